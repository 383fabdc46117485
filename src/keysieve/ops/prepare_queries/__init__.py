"""RoPE on a layer's queries, and quantising its index queries, in one launch."""
