"""The token scores of unpaged FP8 keys, of which each row sees its own span. DeepGEMM's adapters call it.

A span is clamped to the keys, and cut where `out` ends.
"""

import math

from keysieve.batch.reference import keys_at_once
from keysieve.kernels.portable.token_scores import spans as portable
from keysieve.kernels.sm90.token_scores import spans as sm90
from keysieve.runtime import checks
from keysieve.runtime.backends import Call, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Option
from keysieve.runtime.symbols import Sizes


def _check(args: Arguments) -> None:
    """The adapter has checked that the tensors fit each other."""
    checks.integer("q's heads", args.q.shape[1], 1)
    checks.integer("q's dim", args.q.shape[2], 1, limit=checks.MAX_HEAD_DIM)


def _check_sizes(call: Call, sizes: Sizes) -> None:
    checks.integer("kv's keys", sizes.keys, 1, limit=checks.MAX_KEYS)


def _by_reference(args: Arguments) -> None:
    q, weights, keys, scales, starts, ends, from_start, fill, out = args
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
    [sm90.BACKEND, portable.BACKEND, reference(_by_reference)],
    _check_sizes,
)
