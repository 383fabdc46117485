"""Addressing a paged buffer by slot, in plain PyTorch."""

import torch
from torch import Tensor


def in_cache(buffer: Tensor, slots: Tensor) -> Tensor:
    return (slots >= 0) & (slots <= buffer.shape[0] * buffer.shape[1] - 1)


def gather(buffer: Tensor, slots: Tensor) -> Tensor:
    """`buffer` [pages, page_size, ...] at each slot, and zeros for a slot outside it."""
    inside = in_cache(buffer, slots)
    safe = torch.where(inside, slots, 0).flatten()
    entries = buffer[safe // buffer.shape[1], safe % buffer.shape[1]].view(*slots.shape, *buffer.shape[2:])
    return torch.where(inside.view(*slots.shape, *[1] * (buffer.dim() - 2)), entries, 0)


def scatter(buffer: Tensor, slots: Tensor, entries: Tensor) -> None:
    """The inverse of `gather`, skipping slots outside the buffer. On a GPU it would sync with the host."""
    inside = in_cache(buffer, slots)
    buffer[slots[inside] // buffer.shape[1], slots[inside] % buffer.shape[1]] = entries[inside]
