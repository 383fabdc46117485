"""Hopper's attention kernel, for sparse, CTA and paged attention alike."""
