"""A stand-in for `runtime.driver.load`. Its kernels read the very bytes that a launch packs for the CUDA driver."""

import ctypes
import struct
import zlib

from keysieve.runtime import driver
from keysieve.runtime.compiler import CudaKernel
from tests.emulator import fibres, interpreter


def tensor_map(_, *described):
    return struct.pack("6q", *described).ljust(driver.TENSOR_MAP_BYTES, b"\0")


class Driver:
    """Each launch of a CUDA kernel gets the next of a sequence of schedules, which `name` seeds."""

    def __init__(self, name):
        self.seed = zlib.crc32(name.encode()) >> 2

    def load(self, kernel, arch, device):
        if isinstance(kernel, CudaKernel):
            return driver.Loaded(self.submit, kernel, kernel.threads, kernel.max_shared_bytes, 0, 0)
        return driver.Loaded(self.submit, kernel, 0, 0, 0, 0)

    def submit(self, config, kernel, slots, _):
        *grid, threads, _, _, shared_bytes, _, _, _ = struct.unpack_from(driver.CONFIG_FORMAT, config._obj)
        assert min(grid) > 0
        if not isinstance(kernel, CudaKernel):
            interpreter.run(kernel, tuple(grid), (ctypes.string_at(slot, 8) for slot in slots._obj))
            return 0
        assert shared_bytes <= kernel.max_shared_bytes
        self.seed += 1
        params = ctypes.c_void_p(slots._obj[0])
        fault = fibres.build(kernel.program)(params, grid[0], kernel.cluster, threads, shared_bytes, self.seed)
        assert fault is None, fault.decode()
        return 0
