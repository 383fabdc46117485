"""Scoring cached keys, and selecting from the scores."""
