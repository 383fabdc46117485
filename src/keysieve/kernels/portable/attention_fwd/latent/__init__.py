"""Attention over latents, by `mma.sync`."""
