"""The fixed-point accumulators in which kernels sum a pass' dK and dV, and the size of a pass that they allow."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve.kernels.common.tiles import Room
from keysieve.kernels.portable.attention_bwd import sparse_kernels as kernels
from keysieve.runtime.backends import Call
from keysieve.runtime.launch import Launch
from keysieve.runtime.signature import Array, Group
from keysieve.runtime.sizes import dot_side
from keysieve.runtime.triton_kernels import strided, triton_launch, wide

MOST_HEADS = 128  # of a KV head, which one tile holds
WEIGHTS = 1 << 26  # of a pass. With their gradients they take 256 MiB.
MOST_ROWS = 2048  # of a pass. Each doubling takes a bit from a key's accumulator.


class Target(NamedTuple):
    """A gradient [slots, kv_heads, dim], its int32 accumulators and its `bounds`. Those are zeros between passes."""

    sums: Tensor
    fixed: Tensor
    bounds: Tensor

    @classmethod
    def of(cls, sums: Tensor) -> "Target":
        return cls(sums, *(sums.new_zeros(*sums.shape[:2], n, dtype=torch.int32) for n in (sums.shape[2], 2)))


def target_parameter(axis: str) -> Group:
    """Two in one operation need different axes, as an absent one's size is 0."""
    return Group(Target, dict.fromkeys(Target._fields, Array(f"{axis} _ _", written=True, vectors=True)), optional=True)


def room_for(kv_heads: int, group: int, weights: int = WEIGHTS) -> Room:
    return Room(weights, 1, kv_heads * dot_side(group), MOST_ROWS)


def fixed_of(target: Any) -> dict[str, Any]:
    """The Triton kernels' arguments for a call's `Target`."""
    count, _, dim = target.sums.shape
    return {"bounds": strided(target.bounds, 2), "fixed": strided(target.fixed), "count": wide(count), "DIM": dim}


def convert_launch(call: Call, target: Any, uncounted: int = 0) -> Launch:
    """A key's scale is for `uncounted` more listings than its bounds have."""
    count, kv_heads, _ = target.sums.shape
    arguments = fixed_of(target) | {"sums": strided(target.sums), "UNCOUNTED": uncounted}
    return triton_launch(call, "convert", kernels.bwd_convert_kernel, [(count + 15) // 16, kv_heads], arguments)
