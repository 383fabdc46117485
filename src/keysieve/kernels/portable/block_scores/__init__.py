"""Block scoring in Triton."""
