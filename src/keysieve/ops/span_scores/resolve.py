"""Its parameters, definition and back ends. A span is clamped to the keys, and cut where `out` ends."""

import math

from torch import Tensor

from keysieve.batch.reference import keys_at_once
from keysieve.ops.span_scores import portable, sm90
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Option
from keysieve.runtime.symbols import Sizes


def _check(q: Tensor, *_: object) -> None:
    """The adapter has checked that the tensors fit each other."""
    checks.integer("q's heads", q.shape[1], 1)
    checks.integer("q's dim", q.shape[2], 1, limit=checks.MAX_HEAD_DIM)


def _check_sizes(call: Call, sizes: Sizes) -> None:
    checks.integer("kv's keys", sizes.keys, 1, limit=checks.MAX_KEYS)


def _by_reference(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    scales: Tensor,
    starts: Tensor,
    ends: Tensor,
    from_start: bool,
    fill: bool,
    out: Tensor,
) -> None:
    if fill:
        out.fill_(-math.inf)
    step = keys_at_once(q)
    for row, (start, end) in enumerate(zip(starts.clamp(min=0).tolist(), ends.tolist(), strict=True)):
        end, shift = min(end, len(keys), start + out.shape[1]), start * from_start
        for first in range(start, end, step):
            some = slice(first, min(first + step, end))
            sums = (keys[some].double() @ q[row].double().T).relu() @ weights[row].double()
            out[row, first - shift : some.stop - shift] = sums * scales[some]


SPAN_SCORES = Operation(
    "span_scores",
    {
        "q": Array("rows _ _", vectors=True),
        "weights": Array("rows _", vectors=True),
        "keys": Array("keys _", vectors=True, contiguous=True),
        "scales": Array("keys"),
        "starts": Array("rows"),
        "ends": Array("rows"),
        "from_start": Option(bool),  # whether a row's scores start at column 0, rather than where its keys lie
        "fill": Option(bool),  # whether its other columns get -inf
        "out": Array("rows width", written=True, contiguous=True),
    },
    _check,
    [
        Backend("sm90", "hopper", sm90.HopperSpans, sm90.declines),
        Backend("portable", "gpu", portable.prepare),
        reference(_by_reference),
    ],
    _check_sizes,
)
