"""Hopper's gradients for blocks of 128 keys of 128 dims, in one pass over the picks."""
