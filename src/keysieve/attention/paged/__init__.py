"""Attention over keys found through a page table: whole blocks, a window, or all of them."""
