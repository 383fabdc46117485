"""The indexer's loss in Triton."""
