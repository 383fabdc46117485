"""Programmatic dependent launch in Triton: a kernel's programs start while the kernel before it still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_wait_and_launch_dependents(PDL: tl.constexpr) -> None:
    """Must come before any access to global memory."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
