"""Token scoring in Triton."""
