"""Quantising the token indexer's queries."""
