"""Hopper's attention kernel, for sparse, block and paged attention alike."""
