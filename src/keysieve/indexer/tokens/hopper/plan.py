"""The launch configuration of Hopper's scoring kernel, as a pure function of shapes and device facts."""

import functools
import math
from dataclasses import dataclass

from keysieve.runtime.device import Gpu
from keysieve.runtime.sizes import ceil_div, power_of_two_above

HEADS = (32, 64)
KEYS, THREADS = 64, 384
SAMPLE_STRIDE = 64
_MATH_THREADS, _MAX_COLUMNS = 256, 256
_TILES_PER_BLOCK = 4  # with fewer, a block would spend most of its time starting


@dataclass(frozen=True)
class Tiling:
    """One variant of the kernel. The fields are the constants of the same meaning in setup.cuh."""

    heads: int
    rows: int
    shared_tiles: bool
    stages: int = 8

    @property
    def group(self) -> int:
        return 2 * self.rows if self.shared_tiles else self.rows

    @property
    def shared_bytes(self) -> int:
        """The size of `Shared` in setup.cuh."""
        return 2 * 128 * self.rows * self.heads + ceil_div(self.stages * (132 * KEYS + 24) + 60, 1024) * 1024

    @property
    def _lane_rows(self) -> int:
        return max(1, self.rows // 4)

    @property
    def tray(self) -> int:
        """In prefill, what the shared memory has left. Decode has time to empty small ones."""
        return (47 if self.shared_tiles else 15) // self._lane_rows

    def claimed_bytes(self, mode: str) -> int:
        """Over half an SM's, so that blocks which start early cannot crowd onto the SMs that are free first."""
        trays = _MATH_THREADS * self._lane_rows * self.tray * 8 if mode == "gated" else 0
        return max(self.shared_bytes + trays, 114 << 10)


@dataclass(frozen=True)
class HopperPlan:
    tiling: Tiling
    blocks: int

    def describe(self) -> str:
        return f"{self.tiling.group}-row × {KEYS}-key tiles, {self.blocks} persistent blocks"


@functools.lru_cache(maxsize=4096)
def plan_hopper(gpu: Gpu, rows: int, rows_per_request: int, keys: int, heads: int) -> HopperPlan:
    """`keys` is the most that a row can be scored against. No choice here changes a score's bits."""
    most = _MAX_COLUMNS // heads
    tiling = Tiling(heads, min(power_of_two_above(rows_per_request), most), rows_per_request > most)
    groups = ceil_div(rows, max(1, min(rows_per_request, tiling.group)))
    return HopperPlan(tiling, max(1, min(gpu.multiprocessors, groups * ceil_div(keys, _TILES_PER_BLOCK * KEYS))))


def gate_rank(k: int, room: int) -> int:
    """The rank in a row's sample to gate at, given the `room` for what passes.

    It is well past the winners that the sample should hold, or as far from those as from the room's end.
    """
    winners = k / SAMPLE_STRIDE
    halfway = (math.sqrt(winners) + math.sqrt(room / SAMPLE_STRIDE)) ** 2 / 4
    return math.ceil(min(winners + 4 * math.sqrt(winners) + 4, halfway))
