"""`quantize_index_queries`' parameters, checks and back ends."""

from torch import Tensor

from keysieve.ops.quantize_queries.portable import quantizer
from keysieve.ops.quantize_queries.reference import quantize_queries
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, FixedLaunches, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Option

AXES = ("rows", "heads", "dim")


def _check(q: Tensor, weights: Tensor, power_of_two: bool, codes: Tensor, folded: Tensor) -> None:
    checks.tensor("q", q, AXES, checks.FLOATS)
    checks.tensor("weights", weights, q.shape[:2], checks.FLOATS, q.device)
    checks.flag("power_of_two_scales", power_of_two)
    checks.integer("q's dim", q.shape[2], 1, limit=checks.MAX_HEAD_DIM)
    checks.tensor("codes", codes, q.shape, (checks.FP8,), q.device)
    checks.tensor("folded", folded, q.shape[:2], checks.FLOATS[:1], q.device)


def _prepare(call: Call) -> FixedLaunches:
    codes, folded = call.copies.contiguous(call.codes), call.copies.contiguous(call.folded)
    return FixedLaunches(quantizer(call, call.q.shape[0], call.q, call.weights, codes, folded, call.power_of_two))


def _by_reference(q: Tensor, weights: Tensor, power_of_two: bool, codes: Tensor, folded: Tensor) -> None:
    codes[:], folded[:] = quantize_queries(q, weights, power_of_two)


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
    [Backend("portable", "gpu", _prepare), reference(_by_reference)],
)
