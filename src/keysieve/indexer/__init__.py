"""The token indexer: scoring cached keys, and selecting from the scores."""
