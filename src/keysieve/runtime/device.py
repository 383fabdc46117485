"""The facts about a device that the plans depend on."""

import functools
import os
from typing import NamedTuple

import torch

from keysieve.errors import UnsupportedValue
from keysieve.runtime import checks, compiler, driver

PORTABLE_VARIABLE = "KEYSIEVE_PORTABLE"
MAX_SPLITS = 65535  # a grid's second axis
OLDEST_CUDA = 12  # of the driver: TMA descriptors came with it
_MOST_FREE_SMS = 1024  # more than any GPU has; a call checks against its own

free_sms = 0


class Gpu(NamedTuple):
    """What a plan may know of a GPU.

    On Hopper, a cluster lies within one GPC, so only the driver knows how many run at once with an SM for each block.
    The defaults are an H100 SXM's.
    """

    capability: tuple[int, int]
    multiprocessors: int
    portable: bool = False
    clusters_of_8: int = 15
    clusters_of_16: int = 7

    @property
    def tuned(self) -> bool:
        """Whether Hopper's own kernels and configurations are used."""
        return self.why_untuned is None

    @property
    def why_untuned(self) -> str | None:
        if self.capability != (9, 0):
            return f"the GPU is {self.arch}, not Hopper"
        if not self.clusters_of_8:
            return "no cluster of 8 blocks fits on this part of the GPU"
        return f"{PORTABLE_VARIABLE} is set" if self.portable else None

    @property
    def native_fp8(self) -> bool:
        """Whether e4m3 is left to the hardware, instead of being widened by integer arithmetic."""
        return self.tuned

    @property
    def widest_cluster(self) -> int:
        """On Hopper. Clusters of 16 are for a full chip, where they leave few SMs idle."""
        return 16 if self.multiprocessors >= 128 and self.clusters_of_16 else 8

    def clusters_at_once(self, size: int) -> int:
        """Of 8 or 16 blocks. Plans leave the SMs of one cluster over, so that most cards of a kind get the same."""
        return min(max(1, self.multiprocessors // size - 1), self.clusters_of_16 if size == 16 else self.clusters_of_8)

    def without(self, held: int) -> "Gpu":
        """What is left while another kernel holds that many SMs, wherever they lie.

        Each may break a cluster. But a GPC has room for two of 8, and the other kernel's blocks are dealt out in turn.
        """
        if 2 * held > self.multiprocessors:
            raise UnsupportedValue(
                f"leave_sms_free was given {held}; on a GPU of {self.multiprocessors} SMs it takes at most half of them"
            )
        return self._replace(
            multiprocessors=self.multiprocessors - held,
            clusters_of_8=max(self.clusters_of_8 - held, (self.clusters_of_8 + 1) // 2),
            clusters_of_16=max(self.clusters_of_16 - held, 0),
        )

    @property
    def arch(self) -> str:
        return "sm_90a" if self.capability == (9, 0) else "sm_{}{}".format(*self.capability)


def check_driver(version: tuple[int, int], nvrtc: str) -> None:
    """A driver loads the machine code of any compiler of its own major version, or of an older one."""
    needed = max(OLDEST_CUDA, int(nvrtc.partition(".")[0]))
    if version[0] < needed:
        raise UnsupportedValue(
            f"the NVIDIA driver is for CUDA {version[0]}.{version[1]}; "
            f"with NVRTC {nvrtc}, keysieve takes one for CUDA {needed}.0 or later"
        )


@functools.cache
def _gpu(device: torch.device, portable: bool) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    if torch.version.hip or capability < (8, 0):
        raise UnsupportedValue(f"the tensors are on {properties.name}; keysieve takes NVIDIA GPUs of sm_80 or later")
    check_driver(driver.version(), compiler.nvrtc_version())
    gpu = Gpu(capability, properties.multi_processor_count, portable)
    if capability != (9, 0):
        return gpu
    of_8, of_16 = (driver.clusters_that_fit(size, gpu.arch, device) for size in (8, 16))
    return gpu._replace(clusters_of_8=of_8, clusters_of_16=of_16)


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU whose kernels serve tensors on `device`, or None where the reference does."""
    if device.type != "cuda":
        return None
    return _gpu(device, os.environ.get(PORTABLE_VARIABLE, "0") not in ("", "0"))


def current_multiprocessors() -> int:
    """Of the current GPU, or 1 without one."""
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 1


def leave_sms_free(count: int) -> int:
    """Plans this process's later calls for a GPU on which other kernels, such as those that communicate, hold some SMs.

    Persistent kernels then launch that many fewer blocks, and no cluster is so wide that it would have to wait for the
    other kernel to end. A graph keeps the plans that it was captured with.

    Args:
        count: at most half of the GPU's SMs. It is 0 at first.

    Returns:
        The count until now.
    """
    global free_sms
    checks.integer("count", count, 0, _MOST_FREE_SMS)
    before, free_sms = free_sms, count
    return before


def describe(device: torch.device) -> str:
    gpu = gpu_of(device)
    if gpu is None:
        return "CPU"
    path = "tuned" if gpu.tuned else "portable"
    return f"{torch.cuda.get_device_name(device)} ({gpu.arch}, {gpu.multiprocessors} SMs, {path} path)"
