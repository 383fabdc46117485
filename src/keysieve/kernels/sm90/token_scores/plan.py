"""The launch configuration of Hopper's scoring kernel, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysieve.runtime.gpu import HOPPER_SHARED_BYTES, Gpu
from keysieve.runtime.sizes import ceil_div, power_of_two_above

HEADS = (32, 64)  # those that have spans, and a threshold without pruning
MOST_HEADS, KEY_BYTES = 64, (128, 256, 512)
KEYS, DIM = 64, 128
SAMPLE_STRIDE = 64
_CONSUMER_THREADS, _LEAST_HEADS, _LEAST_COLUMNS, _MOST_ROWS = 256, 4, 8, 16
_MXFP4_KEY_BYTES = 68
_WARPGROUPS = 2
_PREFILL_STAGED, _DECODE_STAGED = 47, 15  # candidates for each thread
_CANDIDATE_BYTES = _MBARRIER_BYTES = 8
_ATOM_ALIGNMENT = 1024
_HALF_AN_SM = 114 << 10  # of shared memory
_TILES_PER_CTA = 4  # with fewer, a CTA would spend most of its time starting


class Keys(NamedTuple):
    """How a cache has them `stored`: "scaled" e4m3, "plain" or "mxfp4". `size` is a key's bytes in a tile."""

    stored: str = "scaled"
    size: int = DIM


PACKED = Keys()


class Tiling(NamedTuple):
    """One variant of the kernel. The fields are the constants of the same meaning in storage.cuh."""

    heads: int
    rows: int
    shared_tiles: bool
    keys: Keys = PACKED
    filters: bool = False  # whether it leaves room for staging buffers

    @property
    def stages(self) -> int:
        """As many as fit beside a prefill's queries."""
        return 12 if self.keys.stored == "mxfp4" else {128: 8, 256: 4 if self.filters else 6, 512: 4}[self.keys.size]

    @property
    def few_registers(self) -> bool:
        """Whether a CTA can leave half an SM's for the next kernel."""
        return self.rows * self.heads <= 64 and self.rows <= 4

    @property
    def threads(self) -> int:
        """With few rows, upcasting MXFP4 sets the pace, and gets a warpgroup more."""
        return 512 if self.keys.stored == "mxfp4" and self.few_registers else 384

    @property
    def group(self) -> int:
        return _WARPGROUPS * self.rows if self.shared_tiles else self.rows

    @property
    def shared_bytes(self) -> int:
        """The size of `SharedStorage` in storage.cuh."""
        queries = _WARPGROUPS * self.rows * self.heads * self.keys.size
        stage, scalars = KEYS * (self.keys.size + 4) + 3 * _MBARRIER_BYTES, 4 * (self.threads // 32 + 3)
        return queries + ceil_div(self.stages * stage + scalars, _ATOM_ALIGNMENT) * _ATOM_ALIGNMENT

    @property
    def lane_rows(self) -> int:
        return max(1, self.rows // 4)

    @property
    def staged(self) -> int:
        """In prefill, what fits beside the positions of listed keys. Decode has time to empty small ones."""
        left = (HOPPER_SHARED_BYTES - self.shared_bytes - 4 * self.stages * KEYS) // _CANDIDATE_BYTES
        each = min(left // _CONSUMER_THREADS, _PREFILL_STAGED if self.shared_tiles else _DECODE_STAGED)
        return max(1, each // self.lane_rows - 1 | 1)

    @property
    def claimed_bytes(self) -> int:
        """Over half an SM's, so that CTAs which start early cannot crowd onto the SMs that are free first."""
        staging = _CONSUMER_THREADS * self.lane_rows * self.staged * _CANDIDATE_BYTES * self.filters
        mxfp4 = self.stages * KEYS * _MXFP4_KEY_BYTES if self.keys.stored == "mxfp4" else 0
        return max(self.shared_bytes + staging + mxfp4, _HALF_AN_SM)


class HopperPlan(NamedTuple):
    tiling: Tiling
    ctas: int

    def describe(self) -> str:
        return f"{self.tiling.group}-row × {KEYS}-key tiles, {self.ctas} persistent CTAs"


def tiling_for(rows_per_request: int, heads: int, sampling: bool = False, keys: Keys = PACKED) -> Tiling:
    """Heads are padded. Sampling is bound by its scattered reads, so a narrower MMA would only add variants."""
    heads = max(_LEAST_HEADS, power_of_two_above(heads))
    columns = 64 if keys.size == KEY_BYTES[-1] else 256 if heads in HEADS else 128  # what memory and registers hold
    most = min(columns // heads, _MOST_ROWS)
    rows = most if sampling else min(max(power_of_two_above(rows_per_request), _LEAST_COLUMNS // heads), most)
    return Tiling(heads, rows, rows_per_request > most, keys)


def plan_hopper(
    gpu: Gpu, rows: int, rows_per_request: int, capacity: int, heads: int, sampling: bool = False, keys: Keys = PACKED
) -> HopperPlan:
    """No choice here changes a score's bits."""
    tiling = tiling_for(rows_per_request, heads, sampling, keys)
    scored = capacity // SAMPLE_STRIDE if sampling else capacity
    groups = ceil_div(rows, max(1, min(rows_per_request, tiling.group)))
    return HopperPlan(tiling, max(1, min(gpu.multiprocessors, groups * ceil_div(scored, _TILES_PER_CTA * KEYS))))
