"""Combining attention over disjoint sets of keys."""
