"""`prepare_queries`' parameters, checks and back ends."""

from torch import Tensor

from keysieve.errors import UnsupportedValue
from keysieve.ops.prepare_queries.portable import prepare
from keysieve.ops.prepare_queries.reference import rotate
from keysieve.ops.quantize_queries.reference import quantize_queries
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Option


def _check(
    q_rope: Tensor,
    index_q: Tensor,
    weights: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    index_cos_sin: Tensor,
    interleaved: bool,
    index_interleaved: bool,
    weight_scale: float,
    power_of_two: bool,
    rotated: Tensor,
    codes: Tensor,
    folded: Tensor,
) -> None:
    checks.tensor("q_rope", q_rope, ("rows", "heads", "rope"), checks.FLOATS)
    (rows, _, rope), device = q_rope.shape, q_rope.device
    checks.tensor("index_q", index_q, (rows, "index_heads", "dim"), checks.FLOATS, device)
    checks.tensor("weights", weights, index_q.shape[:2], checks.FLOATS, device)
    checks.tensor("positions", positions, (rows,), checks.INTEGERS, device)
    if rope < 2 or rope & (rope - 1):
        raise UnsupportedValue(f"q_rope has {rope} dims; it takes a power of two, from 2")
    checks.integer("index_q's dim", index_q.shape[2], rope, limit=checks.MAX_HEAD_DIM)
    for name, table in (("cos_sin", cos_sin), ("index_cos_sin", index_cos_sin)):
        checks.tensor(name, table, ("positions", rope), checks.FLOATS, device)
        checks.integer(f"{name}'s positions", table.shape[0], 1)
    checks.flag("interleaved", interleaved)
    checks.flag("index_interleaved", index_interleaved)
    checks.number("weight_scale", weight_scale)
    checks.flag("power_of_two_scales", power_of_two)
    checks.tensor("rotated", rotated, q_rope.shape, (q_rope.dtype,), device)
    checks.tensor("codes", codes, index_q.shape, (checks.FP8,), device)
    checks.tensor("folded", folded, weights.shape, checks.FLOATS[:1], device)


def _by_reference(
    q_rope: Tensor,
    index_q: Tensor,
    weights: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    index_cos_sin: Tensor,
    interleaved: bool,
    index_interleaved: bool,
    weight_scale: float,
    power_of_two: bool,
    rotated: Tensor,
    codes: Tensor,
    folded: Tensor,
) -> None:
    rotated[:] = rotate(q_rope, positions, cos_sin, interleaved)
    index_q = rotate(index_q, positions, index_cos_sin, index_interleaved)
    codes[:], folded[:] = quantize_queries(index_q, weights.float() * weight_scale, power_of_two)


PREPARE_QUERIES = Operation(
    "prepare_queries",
    {
        "q_rope": Array("rows _ _", vectors=True),
        "index_q": Array("rows _ _", vectors=True),
        "weights": Array("rows _"),
        "positions": Array("rows"),
        "cos_sin": Array("_ _", vectors=True),
        "index_cos_sin": Array("_ _", vectors=True),
        "interleaved": Option(bool),
        "index_interleaved": Option(bool),
        "weight_scale": Option(float),
        "power_of_two": Option(bool),
        "rotated": Array("rows _ _", written=True, vectors=True, contiguous=True),
        "codes": Array("rows _ _", written=True, vectors=True, contiguous=True),
        "folded": Array("rows _", written=True, contiguous=True),
    },
    _check,
    [Backend("portable", "gpu", prepare), reference(_by_reference)],
)
