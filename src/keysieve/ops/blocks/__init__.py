"""The block indexer of MiniMax-M3."""
