"""The `AttentionState` that attention and merging write, as a parameter."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from keysieve.results import AttentionState
from keysieve.runtime import checks
from keysieve.runtime.signature import Array, Group

STATE = Group(
    AttentionState, {"out": Array("rows _ _", written=True, vectors=True), "lse": Array("rows _", written=True)}
)
SINKS = Array("_", optional=True)


def new_state(like: Tensor, rows: int, heads: int, dim: int, given: AttentionState | None = None) -> AttentionState:
    """Allocates what is not `given`."""
    out = lse = None
    if given is not None:
        checks.instance("out", given, AttentionState)
        out, lse = given
    return AttentionState(
        like.new_empty(rows, heads, dim) if out is None else out,
        like.new_empty(rows, heads, dtype=torch.float32) if lse is None else lse,
    )


def is_whole(out: object) -> TypeGuard[AttentionState]:
    return type(out) is AttentionState and out.out is not None and out.lse is not None


def check_state(out: AttentionState, sinks: Tensor | None, shape: Sequence[int], device: torch.device) -> None:
    checks.optional_tensor("sinks", sinks, (shape[1],), checks.FLOATS, device)
    checks.instance("out", out, AttentionState)
    checks.tensor("out.out", out.out, shape, checks.FLOATS, device)
    checks.tensor("out.lse", out.lse, shape[:2], (torch.float32,), device)
