"""Attention's backward pass on Hopper."""
