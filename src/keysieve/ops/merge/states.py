"""The `AttentionState` that attention and merging write, as a parameter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from keysieve.results import AttentionState
from keysieve.runtime import checks
from keysieve.runtime.signature import Array, Group

STATE = Group(
    AttentionState, {"out": Array("rows _ _", written=True, vectors=True), "lse": Array("rows _", written=True)}
)
SINKS = Array("_", optional=True)


def new_state(like: Tensor, rows: int, heads: int, dim: int) -> AttentionState:
    return AttentionState(like.new_empty(rows, heads, dim), like.new_empty(rows, heads, dtype=torch.float32))


def check_state(out: AttentionState, sinks: Tensor | None, shape: Sequence[int], device: torch.device) -> None:
    checks.optional_tensor("sinks", sinks, (shape[1],), checks.FLOATS, device)
    checks.instance("out", out, AttentionState)
    checks.tensor("out.out", out.out, shape, checks.FLOATS, device)
    checks.tensor("out.lse", out.lse, shape[:2], (torch.float32,), device)
