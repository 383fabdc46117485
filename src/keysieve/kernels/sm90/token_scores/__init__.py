"""Hopper's scoring kernel for the packed FP8 cache."""
