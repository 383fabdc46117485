"""Finding the `Gpu` that a call is planned for."""

import functools
import os
import threading

import torch

from keysieve.errors import UnsupportedValue
from keysieve.runtime import checks, compiler, driver
from keysieve.runtime.gpu import ADA, ARCHITECTURES, PORTABLE_VARIABLE, SMALL_CLUSTERS, Gpu, pretended

OLDEST_CUDA = 12  # of the driver: TMA descriptors came with it
_MOST_FREE_SMS = 1024  # more than any GPU has; a call checks against its own

free_sms = 0


def check_driver(version: tuple[int, int], nvrtc: str) -> None:
    """A driver loads the machine code of any compiler of its own major version, or of an older one."""
    needed = max(OLDEST_CUDA, int(nvrtc.partition(".")[0]))
    if version[0] < needed:
        raise UnsupportedValue(
            f"the NVIDIA driver is for CUDA {version[0]}.{version[1]}; "
            f"with NVRTC {nvrtc}, keysieve takes one for CUDA {needed}.0 or later"
        )


def standing_in(name: str, capability: tuple[int, int]) -> Gpu:
    """A typical card of an older architecture, whose plans and code a GPU of this capability runs."""
    older = {Gpu(one, 0).arch: one for one in ARCHITECTURES if one <= min(capability, ADA)}
    if name not in older:
        raise UnsupportedValue(f"{PORTABLE_VARIABLE} is {name!r}; on this GPU it takes 0, 1, {', '.join(older)}")
    return Gpu.named(name)._replace(runs_on=capability)


@functools.cache
def _gpu(device: torch.device, portable: str) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    if torch.version.hip or capability < min(ARCHITECTURES):
        raise UnsupportedValue(f"the tensors are on {properties.name}; keysieve takes NVIDIA GPUs of sm_80 or later")
    check_driver(driver.version(), compiler.nvrtc_version())
    if portable.startswith("sm_"):
        return standing_in(portable, capability)
    gpu = Gpu(
        capability, properties.multi_processor_count, portable not in ("", "0"), l2_bytes=properties.L2_cache_size
    )
    if not gpu.uses("clusters"):
        return gpu
    *smaller, of_8, of_16 = (driver.clusters_that_fit(size, gpu.arch, device) for size in (*SMALL_CLUSTERS, 8, 16))
    return gpu._replace(small_clusters=tuple(smaller), clusters_of_8=of_8, clusters_of_16=of_16)


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU whose kernels serve tensors on `device`, or None where the reference does."""
    if device.type != "cuda":
        return None
    return _gpu(device, os.environ.get(PORTABLE_VARIABLE, ""))


def planned_for(device: torch.device) -> Gpu | None:
    """The same, unless `explain` was asked about another."""
    return pretended.get(threading.get_ident()) or gpu_of(device)


def current_multiprocessors() -> int:
    """Of the current GPU, or 1 without one."""
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 1


def leave_sms_free(count: int) -> int:
    """Plans this process's later calls for a GPU on which other kernels, such as those that communicate, hold some SMs.

    Persistent kernels then launch that many fewer CTAs, and no cluster is so wide that it would have to wait for the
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
    return "CPU" if gpu is None else f"{torch.cuda.get_device_name(device)} ({gpu.describe()})"


def is_capturing(like: torch.Tensor) -> bool:
    """Whether work on its device goes into a CUDA graph, so that the host cannot wait for it."""
    return like.is_cuda and torch.cuda.is_current_stream_capturing()
