"""The backward pass for a grouped-query cache of 128 dims in bf16, a tile of keys at a time."""
