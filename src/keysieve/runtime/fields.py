"""Tensors as the 64-bit fields of a CUDA kernel's parameters. params.cuh reads them."""

import torch
from torch import Tensor

_TYPES = {torch.int32: 0, torch.int64: 1, torch.float32: 2, torch.bfloat16: 3, torch.float16: 4}


def matrix(values: Tensor | None) -> tuple[int, int]:
    return (0, 0) if values is None else (values.data_ptr(), values.stride(0))


def strided(values: Tensor | None) -> tuple[int, ...]:
    """The first three axes."""
    if values is None:
        return 0, 0, 0, 0, 0
    size, (first, second, third, *_) = values.element_size(), (*values.stride(), 0, 0)
    return values.data_ptr(), first * size, second * size, third * size, _TYPES.get(values.dtype, -1)


def integer_type(*tensors: Tensor | None) -> str:
    """The C type in which `Integers` may read all of these."""
    plain = all(values is None or (values.dtype == torch.int32 and values.stride(-1) == 1) for values in tensors)
    return "int" if plain else "i64"


def in_vectors(values: Tensor, axes: int | None = None) -> bool:
    """Whether the last axis is dense, and each line along the leading `axes` starts at a multiple of 16 bytes."""
    bits = 0
    for size, stride in zip(values.shape[: axes or -1], values.stride(), strict=False):
        bits |= stride if size > 1 else 0
    return values.stride(-1) == 1 and (bits * values.element_size() | values.data_ptr()) % 16 == 0


def vectors(values: Tensor) -> Tensor:
    """The tensor, or a copy if it is not `in_vectors`."""
    return values if in_vectors(values) else values.clone(memory_format=torch.contiguous_format)
