"""The facts about a device that the plans depend on."""

import functools
import os
from typing import NamedTuple

import torch

from keysieve.errors import UnsupportedValue

PORTABLE_VARIABLE = "KEYSIEVE_PORTABLE"
MAX_SPLITS = 65535  # a grid's second axis


class Gpu(NamedTuple):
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
def _gpu(device: torch.device, portable: bool) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    if torch.version.hip or capability < (8, 0):
        raise UnsupportedValue(f"the tensors are on {properties.name}; keysieve takes NVIDIA GPUs of sm_80 or later")
    return Gpu(capability, properties.multi_processor_count, portable)


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU whose kernels serve tensors on `device`, or None where the reference does."""
    if device.type != "cuda":
        return None
    return _gpu(device, os.environ.get(PORTABLE_VARIABLE, "0") not in ("", "0"))


def describe(device: torch.device) -> str:
    gpu = gpu_of(device)
    if gpu is None:
        return "CPU"
    path = "tuned" if gpu.tuned else "portable"
    return f"{torch.cuda.get_device_name(device)} ({gpu.arch}, {gpu.multiprocessors} SMs, {path} path)"
