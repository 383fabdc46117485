"""Scoring blocks and selecting the best, in bounded scratch."""
