"""A row's divergence and its scores' gradient, from the whole of its target T and its scores I.

KL = Σ softmax T · (log softmax T - log softmax I)      dI = softmax I - softmax T
"""

import triton
import triton.language as tl
from torch import Tensor

from keysieve.kernels.common.indexer_loss import Results
from keysieve.kernels.portable.softmax import logsumexp
from keysieve.runtime.backends import Call, FixedLaunches
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Array
from keysieve.runtime.sizes import power_of_two_above
from keysieve.runtime.triton_kernels import triton_launch


@triton.jit
def _normalised(logits: tl.tensor) -> tl.tuple:
    total = logsumexp(logits, 0)
    return total, tl.where(logits == float("-inf"), logits, logits - total)


@triton.jit
def kl_divergence_kernel(
    target: tl.tensor, scores: tl.tensor, out: tl.tuple, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A dead key has -inf on both sides. `out` is the divergences, each side's logsumexp, and dI."""
    row, key = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    target_total, logs = _normalised(tl.load(target + row * WIDTH + key, key < WIDTH, float("-inf")))
    student_total, student_logs = _normalised(tl.load(scores + row * WIDTH + key, key < WIDTH, float("-inf")))
    shares = tl.exp(logs)
    tl.store(out[0] + row, tl.sum(tl.where(shares != 0, shares * (logs - student_logs), 0.0)))
    tl.store(out[1] + row, target_total)
    tl.store(out[2] + row, student_total)
    tl.store(out[3] + row * WIDTH + key, tl.exp(student_logs) - shares, key < WIDTH)


def _launches(call: Call) -> FixedLaunches:
    rows, width = call.target.shape
    out, block = (call.divergences, call.target_totals, call.student_totals, call.d_scores), power_of_two_above(width)
    arguments = {"target": call.target, "scores": call.scores, "out": out, "WIDTH": width, "BLOCK": block}
    warps = 8 if block > 2048 else 4
    return FixedLaunches(triton_launch(call, "KL", kl_divergence_kernel, [rows], arguments, num_warps=warps))


_LAUNCH = launcher(
    "loss_divergence",
    {
        **dict.fromkeys(("target", "scores"), Array("rows _", vectors=True)),
        **dict.fromkeys(("divergences", "target_totals", "student_totals"), Array("rows", written=True)),
        "d_scores": Array("rows _", written=True, vectors=True),
    },
    _launches,
)


def finish(sides: Tensor, results: Results, rows: slice) -> None:
    """Writes some rows' results from `sides`, which is T and then I, [2, rows, s, keys]."""
    divergences = sides.new_empty(sides.shape[1:3])
    totals = (one.view(-1) for one in (divergences, results.target[rows], results.student[rows]))
    _LAUNCH(*sides.flatten(1, 2), *totals, results.d_scores[rows].flatten(0, 1))
    results.loss[rows] = divergences.mean(1)
