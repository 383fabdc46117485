"""The launch configuration of Hopper's block scorer, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysieve.runtime.gpu import Gpu
from keysieve.runtime.sizes import ceil_div

BLOCK_SIZE, DIM, MOST_HEADS = 128, 128, 64
_PIPELINE_BYTES, _DECODE_STAGES = 128 << 10, 4
_BLOCKS_EACH = 2  # with fewer, one warpgroup would idle


class Tiling(NamedTuple):
    """One variant of the kernel. The fields are the constants of the same meaning in the token scorer's params.cuh."""

    heads: int
    key_bytes: int
    shared_tiles: bool
    threads: int = 384

    @property
    def tile_m(self) -> int:
        return 256 if self.shared_tiles else 64

    @property
    def group(self) -> int:
        return self.tile_m // self.heads

    @property
    def stages(self) -> int:
        """With more in decode, a short run's blocks all arrive last."""
        return _PIPELINE_BYTES // (BLOCK_SIZE * self.key_bytes) if self.shared_tiles else _DECODE_STAGES

    @property
    def shared_bytes(self) -> int:
        """The size of `SharedStorage` in kernel.cu."""
        return (self.stages * BLOCK_SIZE + (256 if self.shared_tiles else 128)) * self.key_bytes + 1024


class HopperPlan(NamedTuple):
    tiling: Tiling
    ctas: int

    def describe(self) -> str:
        return f"{self.tiling.tile_m}-query × {BLOCK_SIZE}-key tiles, {self.ctas} persistent CTAs"


def tiling_for(rows_per_request: int, heads: int, key_bytes: int) -> Tiling:
    return Tiling(heads, key_bytes, rows_per_request * heads > 64)


def plan_hopper(
    gpu: Gpu, tiling: Tiling, rows: int, rows_per_request: int, capacity: int, num_splits: int | None = None
) -> HopperPlan:
    """No choice here changes a score's bits."""
    groups = ceil_div(rows, max(1, min(rows_per_request, tiling.group)))
    splits = num_splits or ceil_div(capacity, _BLOCKS_EACH * BLOCK_SIZE)
    return HopperPlan(tiling, max(1, min(gpu.multiprocessors, groups * splits)))
