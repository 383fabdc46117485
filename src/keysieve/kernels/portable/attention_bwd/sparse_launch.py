"""Launching the Triton kernels for lists, which attention's gradients and the indexer's loss share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve.kernels.portable.attention_bwd import fixed_point as passes
from keysieve.kernels.portable.attention_bwd import sparse_kernels as kernels
from keysieve.runtime.backends import Call, FixedLaunches
from keysieve.runtime.launch import Launch
from keysieve.runtime.memory import Scratch
from keysieve.runtime.sizes import ceil_div, dot_side
from keysieve.runtime.symbols import Int, Operand
from keysieve.runtime.triton_kernels import strided, triton_launch, wide

KEYS = 64


class Shape(NamedTuple):
    """A tile has `keys` keys, a KV head's `group` padded to `heads`, and `span` dims."""

    kv_heads: int
    group: int
    heads: int
    dim: int
    value_dim: int
    page_size: int
    keys: int
    span: int


def gathered(buffer: Operand) -> tuple[Any, ...]:
    """A cache [pages, page_size, kv_heads, dim], as the kernels take it."""
    return buffer, *buffer.strides, wide(buffer.shape[0] * buffer.shape[1])


def bounds_of(target: Any) -> tuple[Any, ...] | None:
    return None if target is None else strided(target.bounds, 2)


def max_abs_of(heads: Tensor) -> Tensor:
    """Each head's largest magnitude, from which the kernels bound what it adds to a key."""
    max_abs: Tensor = torch.linalg.vector_norm(heads, torch.inf, 2)
    return max_abs.float()


class ListLaunches:
    """For a call with a contiguous `q`, its `keys` and `slots` [rows, k]."""

    def __init__(self, call: Call, value_dim: int = 0, keys: int = KEYS) -> None:
        (rows, heads, dim), (_, page_size, kv_heads, _) = call.q.shape, call.keys.shape
        padded, self._k = dot_side(heads // kv_heads), call.slots.shape[1]
        span = 64 if padded > 64 or dim <= 64 else 128
        self._shape = Shape(kv_heads, heads // kv_heads, padded, dim, value_dim, page_size, keys, span)
        self._call, self._scratch, self._launches = call, Scratch(call.device), list[Launch]()
        self.keys, self._row_heads = gathered(call.keys), rows * kv_heads

    def for_each_head(self) -> Operand:
        """Scratch, with a value for each listed key and head. They are too small for fp16's range."""
        dtype = torch.bfloat16 if self._call.q.dtype == torch.bfloat16 else torch.float32
        return self._scratch.take(dtype, self._row_heads, self._k, self._shape.heads)

    def _add(self, stage: str, function: Any, programs: Int, **arguments: Any) -> None:
        call, shape = self._call, self._shape
        warps = 8 if shape.heads > 32 or function is kernels.bwd_dkv_kernel else 4  # an address for each atomic
        options: Any = {"num_warps": warps, "num_stages": 3}
        if not call.gpu.large_smem:  # without a budget, ptxas spills to reach one of its own
            options |= {"num_stages": 2, "maxnreg": 255}
        arguments |= {"slots": (*strided(call.slots), self._k), "SHAPE": shape}
        self._launches.append(triton_launch(call, stage, function, [self._row_heads * programs], arguments, **options))

    def by_tile(self, stage: str, function: Any, **arguments: Any) -> None:
        self._add(stage, function, (self._k + self._shape.keys - 1) // self._shape.keys, **arguments)

    def add_dq(self, ds: Operand, d_q: Operand) -> None:
        arguments = {"ds": ds, "keys": self.keys, "d_q": strided(d_q)}
        spans = ceil_div(self._shape.dim, self._shape.span)
        self._add("dQ", kernels.bwd_dq_kernel, spans, **arguments)

    def add_dkv(self, target: Any, **inputs: Operand | None) -> None:
        if target is not None:
            spans, own = ceil_div(target.sums.shape[2], self._shape.span), passes.fixed_of(target)
            self._add("dKV", kernels.bwd_dkv_kernel, spans, **inputs, **own)
            self._launches.append(passes.convert_launch(self._call, target))

    def prepared(self) -> FixedLaunches:
        return FixedLaunches(*self._launches, scratch=self._scratch)
