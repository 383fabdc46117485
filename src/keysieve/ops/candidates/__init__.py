"""Selecting in two levels: one layer nominates blocks, and later ones select among those alone."""
