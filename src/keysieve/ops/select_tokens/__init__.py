"""Scoring tokens and selecting the best, in bounded scratch."""
