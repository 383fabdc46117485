"""The facts about a device that the plans depend on."""

import contextlib
import functools
import os
from dataclasses import dataclass
from typing import Any

import torch

PORTABLE_VARIABLE = "KEYSIEVE_PORTABLE"
MAX_SPLITS = 65535  # a grid's second axis


@dataclass(frozen=True)
class Gpu:
    """What a plan may know of a GPU."""

    capability: tuple[int, int]
    multiprocessors: int
    portable: bool = False

    @property
    def tuned(self) -> bool:
        """Whether Hopper's own kernels and configurations are used."""
        return self.capability == (9, 0) and not self.portable

    @property
    def native_fp8(self) -> bool:
        """Whether e4m3 is left to the hardware, instead of being widened by integer arithmetic."""
        return self.tuned

    @property
    def widest_cluster(self) -> int:
        """On Hopper. Only a full chip surely has 16 SMs in a GPC."""
        return 16 if self.multiprocessors >= 128 else 8

    @property
    def arch(self) -> str:
        return "sm_90a" if self.capability == (9, 0) else "sm_{}{}".format(*self.capability)


@functools.cache
def _describe(device: torch.device, portable: bool) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    if torch.version.hip or capability < (8, 0):
        raise ValueError(f"the tensors are on {properties.name}; keysieve takes NVIDIA GPUs of sm_80 or later")
    return Gpu(capability, properties.multi_processor_count, portable)


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU whose kernels serve tensors on `device`, or None where the reference does."""
    if device.type != "cuda":
        return None
    return _describe(device, os.environ.get(PORTABLE_VARIABLE, "0") not in ("", "0"))


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes `device` the current one for a launch, at no cost if it already is."""
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return contextlib.nullcontext()
    return torch.cuda.device(device)
