"""Addressing a paged buffer by slot, and the checks that all caches share."""

import torch
from torch import Tensor

from keysieve import checks


def check_pages(name: str, buffer: Tensor) -> None:
    pages, page_size = buffer.shape[:2]
    if not 0 < pages * page_size <= checks.MAX_SLOTS:
        raise ValueError(f"{name} has {pages} pages of {page_size}; it takes 1 to 2**31 slots")


def check_scale(name: str, scale: float, buffer: Tensor) -> None:
    checks.number(name, scale, above=0.0)
    if scale != 1.0 and buffer.dtype != checks.FP8:
        raise ValueError(f"{name} is {scale}, but only a float8_e4m3fn buffer takes a per-tensor scale")


def check_read(buffer: Tensor, slots: Tensor) -> None:
    axes = slots.dim() if isinstance(slots, Tensor) else 1
    checks.tensor("slots", slots, ("any",) * axes, checks.INTEGERS, buffer.device)


def check_write(name: str, buffer: Tensor, slots: Tensor, values: Tensor, shape: tuple[int, ...]) -> None:
    checks.tensor("slots", slots, ("tokens",), checks.INTEGERS, buffer.device)
    checks.tensor(name, values, (slots.shape[0], *shape), checks.FLOATS, buffer.device)
    checks.writable("the cache's buffer", buffer)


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
