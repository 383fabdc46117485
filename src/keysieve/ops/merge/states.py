"""The `AttentionState` that attention and merging write, as a parameter and under autograd."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from keysieve.ops.autograd.differentiable import Differentiable
from keysieve.ops.autograd.refusal import refuse, refuse_if_written
from keysieve.results import AttentionState
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend
from keysieve.runtime.operation import Operation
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


class DifferentiableState(Differentiable):
    """`shape` takes the arguments before `out`, and gives the result's."""

    def __init__(
        self,
        operation: Operation,
        shape: Callable[[Any], tuple[int, int, int]],
        wrt: Sequence[str],
        backends: Sequence[Backend],
    ) -> None:
        super().__init__(operation, lambda args: new_state(args[0], *shape(args)), wrt, backends)
        self._shape, self._names = shape, list(operation.signature.parameters)[:-1]

    def run(self, function: str, arguments: Sequence[Any], out: AttentionState | None) -> AttentionState:
        """The public `function`, where some argument requires a gradient. The first has the right rank."""
        named, like, (rows, heads, dim) = (
            dict(zip(self._names, arguments, strict=True)),
            arguments[0],
            self._shape(arguments),
        )
        if out is not None:
            out = new_state(like, rows, heads, dim, out)
            self.operation.run(*arguments, out)
            return AttentionState(*refuse(function, named, *out, why=", as out= is given"))
        one = new_state(like, 1, 1, 1)
        self.operation.check(*arguments, AttentionState(one.out.expand(rows, heads, dim), one.lse.expand(rows, heads)))
        return AttentionState(*refuse_if_written(function, named, *self(*arguments)))
