"""The definition of e4m3 quantisation, in plain PyTorch."""

import math

import torch
from torch import Tensor

from keysieve.runtime.checks import FP8

E4M3_MAX = 448.0
LEAST_MAGNITUDE = 1e-4


def to_e4m3(values: Tensor, scales: Tensor) -> Tensor:
    """A finite value saturates. There is no infinity, so that becomes NaN."""
    scaled = values.float() / scales
    return scaled.clamp(-E4M3_MAX, E4M3_MAX).where(scaled.isfinite(), math.nan).to(FP8)


def quantize(groups: Tensor, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """[..., size] to e4m3 and an fp32 scale for each group. A group with a NaN gets an infinite scale."""
    largest = groups.float().abs().nan_to_num(math.inf, math.inf).amax(-1).clamp(min=LEAST_MAGNITUDE)
    scales = largest / torch.full_like(largest, E4M3_MAX)  # a Python divisor would become a rounded reciprocal
    if power_of_two:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return to_e4m3(groups, scales[..., None]), scales
