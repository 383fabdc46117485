"""`merge_states`."""

import math
import sys

import torch
from torch import Tensor

from keysieve.kernels.portable import merge as portable
from keysieve.kernels.pytorch.merge_bwd import merge_backward
from keysieve.ops.autograd.refusal import wanted
from keysieve.ops.merge import reference as definition
from keysieve.ops.merge.states import SINKS, STATE, DifferentiableState, check_state, is_whole, new_state
from keysieve.results import AttentionState
from keysieve.runtime import checks
from keysieve.runtime.backends import in_torch, reference
from keysieve.runtime.explain import explainable
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Option

AXES = ("splits", "rows", "heads", "dim")


@explainable
def merge_states(
    outs: Tensor, lses: Tensor, *, sinks: Tensor | None = None, base: float = math.e, out: AttentionState | None = None
) -> AttentionState:
    """Merges the parts of a softmax into the whole.

    Args:
        outs: fp32, bf16 or fp16 [splits, rows, heads, dim], each part's normalised output.
        lses: fp32 [splits, rows, heads]. Both -inf and +inf mark an empty part, whose values are ignored.
        sinks: [heads], a natural logit that joins the denominator once. The parts must not include it.
        base: the base of the logarithms in `lses`. The result's `lse` is always a natural log.
        out: buffers to write, of which one may be left out. By default the output has the dtype of `outs`.
            With them there are no gradients.
    """
    if wanted(outs, lses, sinks):
        checks.shape_of("outs", outs, AXES)
        return _GRADIENTS.run("merge_states", (outs, lses, sinks, base), out)
    if not is_whole(out):
        _, rows, heads, dim = checks.shape_of("outs", outs, AXES)
        out = new_state(outs, rows, heads, dim, out)
    MERGE_STATES.run(outs, lses, sinks, base, out)
    return out


def _check(args: Arguments) -> None:
    outs, lses, sinks, base, out = args
    checks.tensor("outs", outs, AXES, checks.FLOATS)
    checks.tensor("lses", lses, outs.shape[:3], (torch.float32,), outs.device)
    checks.integer("outs' dim", outs.shape[3], 1)
    checks.number("base", base, above=1.0, most=sys.float_info.max)  # kernels take its logarithm
    check_state(out, sinks, outs.shape[1:], outs.device)


def _by_reference(args: Arguments) -> None:
    outs, lses, sinks, base, out = args
    for row in range(outs.shape[1]):
        out.out[row], out.lse[row] = definition.merge_states(outs[:, row], lses[:, row], sinks, base)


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
    [portable.BACKEND, reference(_by_reference)],
)
_GRADIENTS = DifferentiableState(
    MERGE_STATES, lambda args: args[0].shape[1:], ("outs", "lses", "sinks"), in_torch(merge_backward)
)
