"""`prepare_queries`."""

import torch
from torch import Tensor

from keysieve.errors import UnsupportedValue
from keysieve.kernels.portable import prepare_queries as portable
from keysieve.ops.autograd.refusal import refuse, wanted
from keysieve.ops.queries.reference import quantize_queries, rotate
from keysieve.runtime import checks
from keysieve.runtime.backends import reference
from keysieve.runtime.explain import explainable
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Option


@explainable
def prepare_queries(
    q_rope: Tensor,
    index_q: Tensor,
    weights: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    index_cos_sin: Tensor | None = None,
    interleaved: bool = True,
    index_interleaved: bool = False,
    weight_scale: float = 1.0,
    power_of_two_scales: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Rotates both kinds of query, and does to the index queries what `quantize_index_queries` does.

    Returns the rotated `q_rope`, the e4m3 index queries, and the fp32 weights. Nothing is rounded in between.

    Args:
        q_rope: [rows, heads, rope], the part of the attention's queries that rotates. `rope` is a power of two.
        index_q: [rows, index_heads, dim], whose first `rope` dims rotate.
        weights: [rows, index_heads].
        positions: [rows]. A negative one counts as 0, and one past the table gives NaN.
        cos_sin: [positions, rope], each position's cosines and then its sines.
        index_cos_sin: the same for the index queries. By default, `cos_sin`.
        interleaved: whether `q_rope` rotates adjacent dims together, rather than its two halves.
        index_interleaved: the same for the index queries.
        weight_scale: multiplies the weights.
        power_of_two_scales: round the scales up, as vLLM does.
    """
    rotated = torch.empty_like(checks.is_tensor("q_rope", q_rope), memory_format=torch.contiguous_format)
    codes = torch.empty_like(
        checks.is_tensor("index_q", index_q), dtype=checks.FP8, memory_format=torch.contiguous_format
    )
    folded = torch.empty_like(
        checks.is_tensor("weights", weights), dtype=torch.float32, memory_format=torch.contiguous_format
    )
    tables = cos_sin, cos_sin if index_cos_sin is None else index_cos_sin
    options = interleaved, index_interleaved, weight_scale, power_of_two_scales
    PREPARE_QUERIES.run(q_rope, index_q, weights, positions, *tables, *options, rotated, codes, folded)
    if wanted(q_rope, index_q, weights, *tables):
        inputs = {"q_rope": q_rope, "index_q": index_q, "weights": weights}
        refuse("prepare_queries", inputs | {"cos_sin": cos_sin, "index_cos_sin": index_cos_sin}, rotated, folded)
    return rotated, codes, folded


def _check(args: Arguments) -> None:
    q_rope, index_q, weights, positions, cos_sin, index_cos_sin = args[:6]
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
    checks.flag("interleaved", args.interleaved)
    checks.flag("index_interleaved", args.index_interleaved)
    checks.number("weight_scale", args.weight_scale)
    checks.flag("power_of_two_scales", args.power_of_two)
    checks.tensor("rotated", args.rotated, q_rope.shape, (q_rope.dtype,), device)
    checks.tensor("codes", args.codes, index_q.shape, (checks.FP8,), device)
    checks.tensor("folded", args.folded, weights.shape, checks.FLOATS[:1], device)


def _by_reference(args: Arguments) -> None:
    args.rotated[:] = rotate(args.q_rope, args.positions, args.cos_sin, args.interleaved)
    index_q = rotate(args.index_q, args.positions, args.index_cos_sin, args.index_interleaved)
    args.codes[:], args.folded[:] = quantize_queries(
        index_q, args.weights.float() * args.weight_scale, args.power_of_two
    )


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
    [portable.BACKEND, reference(_by_reference)],
)
