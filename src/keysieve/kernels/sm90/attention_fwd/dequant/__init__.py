"""Packed latents that are dequantised once for all of a prompt's rows."""
