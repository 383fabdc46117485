"""`merge_states`' parameters, checks and back ends."""

import sys

import torch
from torch import Tensor

from keysieve.ops.merge.portable import merger, split_block
from keysieve.ops.merge.reference import merge_states
from keysieve.ops.merge.states import SINKS, STATE, check_state
from keysieve.results import AttentionState
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, FixedLaunches, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Option

AXES = ("splits", "rows", "heads", "dim")


def _check(outs: Tensor, lses: Tensor, sinks: Tensor | None, base: float, out: AttentionState) -> None:
    checks.tensor("outs", outs, AXES, checks.FLOATS)
    checks.tensor("lses", lses, outs.shape[:3], (torch.float32,), outs.device)
    checks.integer("outs' dim", outs.shape[3], 1)
    checks.number("base", base, above=1.0, most=sys.float_info.max)  # kernels take its logarithm
    check_state(out, sinks, outs.shape[1:], outs.device)


def _prepare(call: Call) -> FixedLaunches:
    splits, rows = call.outs.shape[:2]
    parts, whole = (call.outs, call.lses), (call.out.out, call.out.lse)
    return FixedLaunches(merger(call, rows, split_block(splits), parts, call.sinks, call.base, whole))


def _by_reference(outs: Tensor, lses: Tensor, sinks: Tensor | None, base: float, out: AttentionState) -> None:
    for row in range(outs.shape[1]):
        out.out[row], out.lse[row] = merge_states(outs[:, row], lses[:, row], sinks, base)


MERGE_STATES = Operation(
    "merge_states",
    {
        "outs": Array("_ rows _ _", vectors=True),
        "lses": Array("_ rows _"),
        "sinks": SINKS,
        "base": Option(float),
        "out": STATE,
    },
    _check,
    [Backend("portable", "gpu", _prepare), reference(_by_reference)],
)
