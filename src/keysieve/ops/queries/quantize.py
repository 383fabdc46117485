"""`quantize_index_queries`."""

import torch
from torch import Tensor

from keysieve.kernels.portable import quantize_queries as portable
from keysieve.ops.autograd.refusal import refuse, wanted
from keysieve.ops.queries.reference import quantize_queries
from keysieve.runtime import checks
from keysieve.runtime.backends import reference
from keysieve.runtime.explain import explainable
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Option

AXES = ("rows", "heads", "dim")


@explainable
def quantize_index_queries(q: Tensor, weights: Tensor, *, power_of_two_scales: bool = False) -> tuple[Tensor, Tensor]:
    """Quantises each head of `q` [rows, heads, dim] to e4m3, and folds its scale into `weights` [rows, heads].

    Returns the e4m3 queries and the fp32 weights. `power_of_two_scales` rounds the scales up, as vLLM does.
    """
    rows, heads, dim = checks.shape_of("q", q, AXES)
    codes, folded = q.new_empty(rows, heads, dim, dtype=checks.FP8), q.new_empty(rows, heads, dtype=torch.float32)
    QUANTIZE_QUERIES.run(q, weights, power_of_two_scales, codes, folded)
    if wanted(q, weights):  # the codes mean nothing without the weights
        refuse("quantize_index_queries", {"q": q, "weights": weights}, folded)
    return codes, folded


def _check(args: Arguments) -> None:
    q, weights, power_of_two, codes, folded = args
    checks.tensor("q", q, AXES, checks.FLOATS)
    checks.tensor("weights", weights, q.shape[:2], checks.FLOATS, q.device)
    checks.flag("power_of_two_scales", power_of_two)
    checks.integer("q's dim", q.shape[2], 1, limit=checks.MAX_HEAD_DIM)
    checks.tensor("codes", codes, q.shape, (checks.FP8,), q.device)
    checks.tensor("folded", folded, q.shape[:2], checks.FLOATS[:1], q.device)


def _by_reference(args: Arguments) -> None:
    args.codes[:], args.folded[:] = quantize_queries(args.q, args.weights, args.power_of_two)


QUANTIZE_QUERIES = Operation(
    "quantize_index_queries",
    {
        "q": Array("rows _ _", vectors=True),
        "weights": Array("rows _", vectors=True),
        "power_of_two": Option(bool),
        "codes": Array("rows _ _", written=True, vectors=True, contiguous=True),
        "folded": Array("rows _", written=True, vectors=True, contiguous=True),
    },
    _check,
    [portable.BACKEND, reference(_by_reference)],
)
