"""A back end of `quantize_index_queries` for Blackwell, whole in one module. Its kernel only marks the weights."""

import triton
import triton.language as tl

from keysieve.runtime.backends import Backend, FixedLaunches
from keysieve.runtime.gpu import Needs
from keysieve.runtime.triton_kernels import triton_launch


@triton.jit
def toy_kernel(folded, HEADS: tl.constexpr):
    tl.store(folded + tl.program_id(0) * HEADS + tl.arange(0, HEADS), 7.0)


def declines(call):
    if call.gpu.capability < (10, 0):
        return "it is for Blackwell"
    return None if call.q.shape[1] == 4 else "it takes 4 heads"


def prepare(call):
    arguments = {"folded": call.copies.contiguous(call.folded), "HEADS": 4}
    return FixedLaunches(triton_launch(call, "mark", toy_kernel, [call.q.shape[0]], arguments))


BACKEND = Backend("toy", prepare, declines, Needs(("TMA", "FP8"), 200 << 10))
