"""The end of a softmax, shared by the attention and reduce kernels so that they treat the sink alike."""

import math

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(math.log2(math.e)), tl.constexpr(math.log(2))


@triton.jit
def finish(top: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From `total = sum(exp(logit - top))`: the factor that normalises sums weighted that way, and the lse.

    With no keys, `top` is -inf and `total` is 0. With no sink, `sink` is -inf.
    """
    peak = tl.maximum(top, sink)
    nothing = peak == float("-inf")
    rescale = tl.where(top == peak, 1.0, tl.exp(top - peak))
    denominator = total * rescale + tl.where(sink == peak, 1.0, tl.exp(sink - peak))
    return tl.where(nothing, 0.0, rescale / denominator), peak + tl.log(denominator)


@triton.jit
def flash_mla_lse(top: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Without the sink, and +inf for no keys."""
    lse = top + tl.log(total)
    return tl.where(lse == float("-inf"), float("inf"), lse)
