"""The CUDA driver: loading kernels, launching them, and encoding TMA descriptors."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from keysieve.runtime.compiler import CudaKernel, Kernel, Program, binary_of

# CUlaunchConfig, padded to 64 bytes: grid, block, shared bytes, stream, attributes, and their count.
CONFIG_FORMAT = "=7I4xQQI12x"
CONFIG_WITHOUT_STREAM, STREAM_WORD = "=7I4x8xQI12x", 4
MAX_PARAMETER_BYTES = 4096
TENSOR_MAP_BYTES = 128
_ATTRIBUTE_FORMAT = "=I4x3I52x"  # CUlaunchAttribute: an id, and a union of 64 bytes
_LIBRARY = "libcuda.so.1"
_PORTABLE_CLUSTER = 8
_ATOM_ROW_BYTES = 128
_PROBE = Program("keysieve_probe", 'extern "C" __global__ void keysieve_probe() {}')
_PROBE_SHARED_BYTES = 200 << 10  # over half of an SM's, so that each block has one to itself


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver  # not at import time: CPU tensors never need it

    return driver


def _call(function: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None


def version() -> tuple[int, int]:
    """Of the newest CUDA that the driver serves."""
    major, rest = divmod(_call("cuDriverGetVersion"), 1000)
    return major, rest // 10


def _ensure_context(index: int) -> None:
    """torch binds a context to a thread lazily, so a new thread may have none yet."""
    if not int(_call("cuCtxGetCurrent")):
        _call("cuCtxSetCurrent", _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index)))


class _Staging(threading.local):
    """Where this thread packs a launch: its config, and then its parameters in slots of 8 bytes.

    The driver takes a pointer to each parameter, and copies them before it returns. A kernel whose one parameter is a
    struct uses only the first pointer.
    """

    def __init__(self) -> None:
        start = struct.calcsize(CONFIG_FORMAT)
        memory = ctypes.create_string_buffer(start + MAX_PARAMETER_BYTES)
        slots = range(ctypes.addressof(memory) + start, ctypes.addressof(memory) + len(memory), 8)
        view, pointers = memoryview(memory).cast("B"), (ctypes.c_void_p * len(slots))(*slots)
        self.buffers = view, view.cast("q"), ctypes.byref(memory), ctypes.byref(pointers)


staging = _Staging()


class Loaded(NamedTuple):
    """A kernel on one device. `submit` is cuLaunchKernelEx through ctypes, which costs less than the bindings."""

    submit: Callable[..., int]
    function: Any
    threads: int
    shared_bytes: int
    attributes: int
    attribute_count: int


@functools.cache
def _attributes(cluster: int, pdl: bool) -> tuple[ctypes.Array[ctypes.c_char], int]:
    ids, entries = _driver().CUlaunchAttributeID, []
    if cluster > 1:
        entries.append((ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster, 1, 1))
    if pdl:
        entries.append((ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
    packed = b"".join(struct.pack(_ATTRIBUTE_FORMAT, *entry) for entry in entries)
    return ctypes.create_string_buffer(packed), len(entries)


@functools.cache
def load(kernel: Kernel, arch: str, device: torch.device) -> Loaded:
    """Compiles the kernel if need be."""
    binary, setting = binary_of(kernel, arch), _driver().CUfunction_attribute
    with torch.cuda.device(device):
        _ensure_context(device.index)
        function = _call("cuModuleGetFunction", _call("cuModuleLoadData", binary.cubin), binary.entry.encode())
        most_shared = setting.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", function, most_shared, binary.shared_bytes)
        if kernel.cluster > _PORTABLE_CLUSTER:
            _call("cuFuncSetAttribute", function, setting.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    attributes, count = _attributes(kernel.cluster, kernel.pdl)
    submit, handle = ctypes.CDLL(_LIBRARY).cuLaunchKernelEx, ctypes.c_void_p.from_param(int(function))
    return Loaded(submit, handle, binary.threads, binary.shared_bytes, ctypes.addressof(attributes), count)


def clusters_that_fit(size: int, arch: str, device: torch.device) -> int:
    """How many clusters of `size` blocks run at once, with an SM for each block."""
    probe = load(CudaKernel(_PROBE, 32, _PROBE_SHARED_BYTES, size), arch, device)
    shape = (size, 1, 1, probe.threads, 1, 1, probe.shared_bytes)
    config = struct.pack(CONFIG_FORMAT, *shape, 0, probe.attributes, probe.attribute_count)
    count, results = ctypes.c_int(), _driver().CUresult
    with torch.cuda.device(device):
        status = ctypes.CDLL(_LIBRARY).cuOccupancyMaxActiveClusters(ctypes.byref(count), probe.function, config)
    if status not in (results.CUDA_SUCCESS, results.CUDA_ERROR_INVALID_CLUSTER_SIZE):
        raise RuntimeError(f"cuOccupancyMaxActiveClusters failed with {results(status).name}")
    return count.value


def submit_again(loaded: Loaded, device: torch.device, status: int) -> None:
    """After a launch failed with `status`. Only a missing context is mended."""
    results = _driver().CUresult
    if status in (results.CUDA_ERROR_INVALID_CONTEXT, results.CUDA_ERROR_INVALID_HANDLE):
        _ensure_context(device.index)
        *_, config, slots = staging.buffers
        status = loaded.submit(config, loaded.function, slots, None)
    if status:
        raise RuntimeError(f"cuLaunchKernelEx failed with {results(status).name}")


@functools.lru_cache(maxsize=1024)
def tensor_map(
    index: int, address: int, pages: int, page_stride: int, page_size: int, token_bytes: int, box_tokens: int
) -> bytes:
    """The descriptor through which TMA reads 128 bytes of a page's tokens into an atom, on the current device."""
    driver = _driver()
    _ensure_context(index)
    encoded = _call(
        "cuTensorMapEncodeTiled",
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        3,
        address,
        [driver.cuuint64_t(size) for size in (token_bytes, page_size, pages)],
        [driver.cuuint64_t(stride) for stride in (token_bytes, page_stride)],
        [driver.cuuint32_t(size) for size in (_ATOM_ROW_BYTES, box_tokens, 1)],
        [driver.cuuint32_t(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
