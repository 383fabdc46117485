"""Hopper's gated selection, whose scratch does not grow with the capacity."""
