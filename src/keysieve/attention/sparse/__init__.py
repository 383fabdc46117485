"""Attention over a list of slots."""
