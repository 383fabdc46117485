"""What the back ends share: a pass of rows, its size, and the integers in which kernels sum its keys' gradients."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from keysieve.ops.attention.backward import kernels
from keysieve.ops.gradients.differentiable import Gradients
from keysieve.ops.gradients.tiles import Room
from keysieve.results import AttentionState
from keysieve.runtime.backends import Call
from keysieve.runtime.launch import Launch
from keysieve.runtime.signature import Array, Group
from keysieve.runtime.sizes import power_of_two_above
from keysieve.runtime.symbols import Operand
from keysieve.runtime.triton_kernels import strides, triton_launch, wide

_LEAST_HEADS, MOST_HEADS = 16, 128  # of a KV head, which one tile holds
WEIGHTS = 1 << 26  # of a pass. With their gradients they take 256 MiB.
_MOST_ROWS = 2048  # of a pass. Each doubling takes a bit from a key's integers.


class Pass(NamedTuple):
    """Some rows of a call. `d_q` is written, and so are the `deltas`, which are d_out · out - d_lse."""

    q: Tensor
    state: AttentionState
    d_state: AttentionState
    d_q: Tensor
    deltas: Tensor


Work = tuple[slice, Callable[[Pass], None]]


class Method(Protocol):
    """`found` holds the caches' gradients, once each pass has been run on its rows."""

    found: Gradients

    def work(self) -> Iterator[Work]: ...


class Target(NamedTuple):
    """A gradient [slots, kv_heads, dim], with its integers and its `bounds`, which are zeros between passes."""

    sums: Tensor
    integers: Tensor
    bounds: Tensor

    @classmethod
    def of(cls, sums: Tensor) -> "Target":
        return cls(sums, *(sums.new_zeros(*sums.shape[:2], n, dtype=torch.int32) for n in (sums.shape[2], 2)))


def target_parameter(axis: str) -> Group:
    """Two in one operation need different axes, as an absent one's size is 0."""
    return Group(Target, dict.fromkeys(Target._fields, Array(f"{axis} _ _", written=True, vectors=True)), optional=True)


def padded(group: int) -> int:
    return max(_LEAST_HEADS, power_of_two_above(group))


def room_for(kv_heads: int, group: int, weights: int = WEIGHTS) -> Room:
    return Room(weights, 1, kv_heads * padded(group), _MOST_ROWS)


def strided(operand: Operand, axes: int = 3) -> tuple[Any, ...]:
    return operand, *strides(operand)[:axes]


def integers_of(target: Any) -> dict[str, Any]:
    """The Triton kernels' arguments for a call's `Target`."""
    count, _, dim = target.sums.shape
    return {"bounds": strided(target.bounds, 2), "integers": strided(target.integers), "count": wide(count), "DIM": dim}


def collect_launch(call: Call, target: Any, least_count: int = 0) -> Launch:
    """A key's unit is as if it had at least `least_count` listings."""
    count, kv_heads, _ = target.sums.shape
    arguments = integers_of(target) | {"sums": strided(target.sums), "LEAST_COUNT": least_count}
    return triton_launch(call, "collect", kernels.collect_kernel, [(count + 15) // 16, kv_heads], arguments)
