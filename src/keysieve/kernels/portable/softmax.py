"""The end of a softmax, shared by the attention and reduce kernels so that they treat the sink alike."""

import math

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(math.log2(math.e)), tl.constexpr(math.log(2))


@triton.jit
def finish(row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From `row_sum = sum(exp(logit - row_max))`: the factor that normalises sums weighted that way, and the lse.

    With no keys, `row_max` is -inf and `row_sum` is 0. With no sink, `sink` is -inf.
    """
    peak = tl.maximum(row_max, sink)
    nothing = peak == float("-inf")
    rescale = tl.where(row_max == peak, 1.0, tl.exp(row_max - peak))
    denominator = row_sum * rescale + tl.where(sink == peak, 1.0, tl.exp(sink - peak))
    return tl.where(nothing, 0.0, rescale / denominator), peak + tl.log(denominator)


@triton.jit
def flash_mla_lse(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """Without the sink, and +inf for no keys."""
    lse = row_max + tl.log(row_sum)
    return tl.where(lse == float("-inf"), float("inf"), lse)


@triton.jit
def logsumexp(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    top = tl.max(x, AXIS)
    top = tl.where(tl.abs(top) == float("inf"), 0.0, top)
    return top + tl.log(tl.sum(tl.exp(x - tl.expand_dims(top, AXIS)), AXIS))
