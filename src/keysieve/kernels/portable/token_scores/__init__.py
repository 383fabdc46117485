"""Token scoring by `mma.sync`."""
