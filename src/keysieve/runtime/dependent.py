"""Dependent launch for Triton kernels: on Hopper, a kernel's blocks start while the kernel before it still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def take_turn(DEPENDENT: tl.constexpr) -> None:
    """Must come before any access to global memory. Launch the kernel with `launch_pdl=DEPENDENT`."""
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
