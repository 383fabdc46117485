"""Programmatic dependent launch in Triton: on Hopper, a kernel's blocks start while the one before it still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_wait_and_launch_dependents(PDL: tl.constexpr) -> None:
    """Must come before any access to global memory. Launch the kernel with `pdl=PDL`."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
