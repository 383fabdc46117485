"""Attention over selected keys, and merging its parts."""
