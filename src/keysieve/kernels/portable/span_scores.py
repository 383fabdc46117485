"""Token scores of each row's own span of unpaged keys. A program takes a share of one row's columns."""

import triton
import triton.language as tl

from keysieve.formats.index_tiles import load_operand
from keysieve.runtime.backends import Backend, Call, FixedLaunches
from keysieve.runtime.sizes import power_of_two_above
from keysieve.runtime.triton_kernels import strides, triton_launch

_KEYS, _SHARES, _LEAST_SIDE, _MOST_HEADS = 64, 8, 32, 64


@triton.jit
def span_score_kernel(
    q: tl.tuple,
    weights: tl.tuple,
    keys: tl.tuple,
    scales: tl.tuple,
    starts: tl.tuple,
    ends: tl.tuple,
    out: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    FROM_START: tl.constexpr,
    FILL: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> None:
    """Each tensor comes as a pointer and its strides. The grid is (rows, shares)."""
    row, dim = tl.program_id(0).to(tl.int64), tl.arange(0, DIM_BLOCK).to(tl.int64)
    start = tl.minimum(tl.maximum(tl.load(starts[0] + row * starts[1]), 0), count).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(ends[0] + row * ends[1]), 0), count).to(tl.int32)
    shift = start if FROM_START else 0
    for first in range(tl.program_id(1) * KEYS, width, tl.num_programs(1) * KEYS):
        column = first + tl.arange(0, KEYS).to(tl.int64)
        key = column + shift
        seen, total = (key >= start) & (key < end), tl.zeros((KEYS,), tl.float32)
        if (first + shift < end) & (first + shift + KEYS > start):
            at = keys[0] + key[:, None] * keys[1] + dim[None, :] * keys[2]
            tile = load_operand(at, seen[:, None] & (dim[None, :] < DIM), NATIVE_FP8)
            for first_head in range(0, HEADS, HEAD_BLOCK):
                head = first_head + tl.arange(0, HEAD_BLOCK).to(tl.int64)
                addresses = q[0] + row * q[1] + head[None, :] * q[2] + dim[:, None] * q[3]
                logits = tl.dot(
                    tile, load_operand(addresses, (head[None, :] < HEADS) & (dim[:, None] < DIM), NATIVE_FP8)
                )
                weight = tl.load(weights[0] + row * weights[1] + head * weights[2], head < HEADS, 0.0).to(tl.float32)
                total += tl.sum((logits + tl.abs(logits)) * (0.5 * weight[None, :]), 1)
            total *= tl.load(scales[0] + key * scales[1], seen, 0.0)
        wanted = (column < width) & (seen | FILL)
        tl.store(out[0] + row * out[1] + column * out[2], tl.where(seen, total, float("-inf")), wanted)


def prepare(call: Call) -> FixedLaunches:
    rows, heads, dim = call.q.shape
    tensors = {name: getattr(call, name) for name in ("q", "weights", "keys", "scales", "starts", "ends", "out")}
    arguments = {
        **{name: (tensor, *strides(tensor)) for name, tensor in tensors.items()},
        "count": call.keys.shape[0],
        "width": call.out.shape[1],
        "HEADS": heads,
        "HEAD_BLOCK": min(max(power_of_two_above(heads), _LEAST_SIDE), _MOST_HEADS),
        "DIM": dim,
        "DIM_BLOCK": max(power_of_two_above(dim), _LEAST_SIDE),
        "KEYS": _KEYS,
        "FROM_START": call.from_start,
        "FILL": call.fill,
        "NATIVE_FP8": call.gpu.uses("FP8"),
    }
    return FixedLaunches(triton_launch(call, "score", span_score_kernel, (rows, _SHARES), arguments))


BACKEND = Backend("portable", prepare)
