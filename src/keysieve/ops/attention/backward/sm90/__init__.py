"""Hopper's gradients for bf16 latents, from lists that are sorted by ranges of slots."""
