"""The launch configuration of Hopper's scoring kernel, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysieve.runtime.device import Gpu
from keysieve.runtime.sizes import ceil_div, power_of_two_above

HEADS = (32, 64)
KEYS, DIM, THREADS = 64, 128, 384
SAMPLE_STRIDE = 64
_MATH_THREADS, _MAX_COLUMNS = 256, 256
_TEAMS = 2
_PREFILL_TRAY, _DECODE_TRAY = 47, 15  # candidates for each thread
_CANDIDATE_BYTES = _MBARRIER_BYTES = 8
_PANEL_ALIGNMENT = 1024
_HALF_AN_SM = 114 << 10  # of shared memory
_TILES_PER_BLOCK = 4  # with fewer, a block would spend most of its time starting


class Tiling(NamedTuple):
    """One variant of the kernel. The fields are the constants of the same meaning in setup.cuh."""

    heads: int
    rows: int
    shared_tiles: bool
    packed: bool = True

    @property
    def key_bytes(self) -> int:
        return DIM if self.packed else 2 * DIM

    @property
    def stages(self) -> int:
        """Six of 16-bit keys fit beside a prefill's queries."""
        return 8 if self.packed else 6

    @property
    def group(self) -> int:
        return _TEAMS * self.rows if self.shared_tiles else self.rows

    @property
    def shared_bytes(self) -> int:
        """The size of `Shared` in setup.cuh."""
        queries = _TEAMS * self.rows * self.heads * self.key_bytes
        stage, scalars = KEYS * (self.key_bytes + 4) + 3 * _MBARRIER_BYTES, 4 * (THREADS // 32 + 3)
        return queries + ceil_div(self.stages * stage + scalars, _PANEL_ALIGNMENT) * _PANEL_ALIGNMENT

    @property
    def lane_rows(self) -> int:
        return max(1, self.rows // 4)

    @property
    def tray(self) -> int:
        """In prefill, what the shared memory has left. Decode has time to empty small ones."""
        return (_PREFILL_TRAY if self.shared_tiles else _DECODE_TRAY) // self.lane_rows

    def claimed_bytes(self, mode: str) -> int:
        """Over half an SM's, so that blocks which start early cannot crowd onto the SMs that are free first."""
        trays = _MATH_THREADS * self.lane_rows * self.tray * _CANDIDATE_BYTES if mode == "gated" else 0
        return max(self.shared_bytes + trays, _HALF_AN_SM)


class HopperPlan(NamedTuple):
    tiling: Tiling
    blocks: int

    def describe(self) -> str:
        return f"{self.tiling.group}-row × {KEYS}-key tiles, {self.blocks} persistent blocks"


def tiling_for(rows_per_request: int, heads: int, sampling: bool = False, packed: bool = True) -> Tiling:
    """Sampling is bound by its scattered reads, so a narrower MMA would only add variants."""
    most = _MAX_COLUMNS // heads
    rows = most if sampling else min(power_of_two_above(rows_per_request), most)
    return Tiling(heads, rows, rows_per_request > most, packed)


def plan_hopper(
    gpu: Gpu, rows: int, rows_per_request: int, capacity: int, heads: int, sampling: bool = False, packed: bool = True
) -> HopperPlan:
    """No choice here changes a score's bits."""
    tiling = tiling_for(rows_per_request, heads, sampling, packed)
    keys = capacity // SAMPLE_STRIDE if sampling else capacity
    groups = ceil_div(rows, max(1, min(rows_per_request, tiling.group)))
    return HopperPlan(tiling, max(1, min(gpu.multiprocessors, groups * ceil_div(keys, _TILES_PER_BLOCK * KEYS))))
