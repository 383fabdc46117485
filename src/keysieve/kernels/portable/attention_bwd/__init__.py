"""Attention's backward pass in Triton."""
