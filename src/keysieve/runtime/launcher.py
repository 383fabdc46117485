"""Launching a compiled CUDA kernel on torch's current stream."""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from keysieve.runtime import device as devices
from keysieve.runtime.compiler import Program, cubin_of

_PORTABLE_CLUSTER = 8


@dataclass(frozen=True, eq=False)
class Kernel:
    """A program and how its blocks are launched. It takes one struct of `fields` 64-bit integers.

    Instances are compared by identity, which keeps the look-up on each launch cheap: cache them.
    """

    program: Program
    fields: int
    threads: int
    max_shared_bytes: int
    cluster: int = 1
    dependent: bool = False


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver  # not at import time: CPU tensors never need it

    return driver


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None


def _ensure_context(index: int) -> None:
    """torch binds a context to a thread lazily, so a new thread may have none yet."""
    if not int(_call("cuCtxGetCurrent")):
        _call("cuCtxSetCurrent", _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index)))


@functools.lru_cache(maxsize=1024)
def tensor_map(
    device: torch.device, address: int, pages: int, page_stride: int, page_size: int, box_tokens: int
) -> tuple[int, ...]:
    """The 16 fields through which TMA reads pages of 128-byte tokens into swizzled panels."""
    driver = _driver()
    with devices.current(device):
        _ensure_context(device.index)
        encoded = _call(
            "cuTensorMapEncodeTiled", driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, address,
            [driver.cuuint64_t(size) for size in (128, page_size, pages)],
            [driver.cuuint64_t(stride) for stride in (128, page_stride)],
            [driver.cuuint32_t(size) for size in (128, box_tokens, 1)], [driver.cuuint32_t(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )  # fmt: skip
    return struct.unpack("16q", ctypes.string_at(encoded.getPtr(), 128))


def _attributes(kernel: Kernel) -> list[Any]:
    driver, attributes = _driver(), []
    if kernel.cluster > 1:
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x = kernel.cluster
        cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
        attributes.append(cluster)
    if kernel.dependent:
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)
    return attributes


class _Loaded:
    """A kernel on one device, with the buffers that its launches reuse."""

    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        driver, gpu = _driver(), devices.gpu_of(device)
        assert gpu is not None
        _ensure_context(device.index)
        self.module = _call("cuModuleLoadData", cubin_of(kernel.program, gpu.arch))
        self.function = _call("cuModuleGetFunction", self.module, kernel.program.entry.encode())
        setting = driver.CUfunction_attribute
        limit = setting.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", self.function, limit, kernel.max_shared_bytes)
        if kernel.cluster > _PORTABLE_CLUSTER:
            _call("cuFuncSetAttribute", self.function, setting.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)

        self.config = driver.CUlaunchConfig()
        self.config.gridDimY = self.config.gridDimZ = self.config.blockDimY = self.config.blockDimZ = 1
        self.config.blockDimX = kernel.threads
        if attributes := _attributes(kernel):
            self.config.attrs, self.config.numAttrs = attributes, len(attributes)
        self.layout = struct.Struct(f"{kernel.fields}q")
        self.parameters = ctypes.create_string_buffer(self.layout.size)
        self.pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.parameters))
        self.lock = threading.Lock()

    def launch(self, index: int, blocks: int, shared_bytes: int, fields: Sequence[int]) -> None:
        _ensure_context(index)
        with self.lock:  # the driver copies the parameters before it returns
            self.layout.pack_into(self.parameters, 0, *fields)
            self.config.gridDimX, self.config.sharedMemBytes = blocks, shared_bytes
            self.config.hStream = _driver().CUstream(torch._C._cuda_getCurrentRawStream(index))
            _call("cuLaunchKernelEx", self.config, self.function, ctypes.addressof(self.pointers), 0)


_load = functools.cache(_Loaded)


def launch(kernel: Kernel, device: torch.device, blocks: int, shared_bytes: int, fields: Sequence[int]) -> None:
    """Queues `kernel` on the current stream of `device`, compiling it first if need be."""
    with devices.current(device):
        _load(kernel, device).launch(device.index, blocks, shared_bytes, fields)
