"""The launch configuration for latents, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysieve.caches.latent import VALUE_DIM
from keysieve.kernels.common.splits import invariant_splits
from keysieve.runtime.gpu import Gpu
from keysieve.runtime.sizes import ceil_div

KEYS = 32
DECODE_ROWS = 512  # beyond which rows are taken for a prompt's, which share their keys
MOST_SPLITS = 64  # that are planned
_THREAD_REGISTERS, _SM_REGISTERS = {2: 255, 4: 168}, 1 << 16  # by the slices
# By the heads and whether it is dequantised: a tile's time for a CTA alone on its SM, and what each other CTA adds.
_TILE_MICROSECONDS = {
    (16, False): (1.3, 0.7),
    (16, True): (1.85, 0.7),
    (32, False): (2.05, 0.8),
    (32, True): (2.25, 0.85),
    (64, False): (2.5, 2.5),
    (64, True): (2.85, 2.85),
}


class Entries(NamedTuple):
    """`raw_bytes` is the size of `RawRow` in storage.cuh, or 0 if no source is dequantised."""

    dim: int
    raw_bytes: int


class Tiling(NamedTuple):
    """A CTA has `tile_m` heads of a row, and its warps `slices` of their dims."""

    entries: Entries
    tile_m: int
    slices: int
    read_once: bool = False

    @property
    def threads(self) -> int:
        return 2 * self.tile_m * self.slices

    @property
    def shared_bytes(self) -> int:
        row, raw = 2 * self.entries.dim + 16, self.entries.raw_bytes
        return max(self.tile_m * row, KEYS * (row + (raw or row) + 2 * self.threads))

    @property
    def most_ctas_per_sm(self) -> int:
        """By their registers."""
        return _SM_REGISTERS // (self.threads * _THREAD_REGISTERS[self.slices])


class LatentPlan(NamedTuple):
    tiling: Tiling
    splits: int

    def describe(self) -> str:
        return f"{self.tiling.tile_m}-head × {KEYS}-key tiles, {self.splits}-way split"


def tilings_for(entries: Entries, heads: int) -> list[Tiling]:
    """From the narrowest to the least that holds the heads."""
    return [Tiling(entries, m, slices) for m, slices in ((16, 4), (32, 2), (64, 2)) if m == 16 or m < 2 * heads]


def _cost(gpu: Gpu, tiling: Tiling, ctas: int, tiles: int, splits: int) -> float:
    """In microseconds on an H100, for `ctas` for each split."""
    alone, another = _TILE_MICROSECONDS[tiling.tile_m, tiling.entries.raw_bytes > 0]
    per_sm = min(gpu.ctas_that_fit(tiling.shared_bytes), tiling.most_ctas_per_sm)
    waves, last = divmod(ceil_div(ctas * splits, gpu.multiprocessors), per_sm)
    rounds = waves + bool(last)
    for_a_tile = rounds * (alone - another) + (waves * per_sm + last) * another
    partial_bytes = ctas * splits * tiling.tile_m * VALUE_DIM * 4
    merge = 0 if splits == 1 else 2.5 + partial_bytes / (1.5e6 if 2 * partial_bytes <= gpu.l2_bytes else 1e6)
    return for_a_tile * ceil_div(tiles, splits) + 3 * rounds + merge


def plan_latent(
    gpu: Gpu,
    entries: Entries,
    rows: int,
    heads: int,
    keys: int,
    num_splits: int | None = None,
    batch_invariant: bool = False,
) -> LatentPlan:
    """`keys` bounds a row's. Under `batch_invariant`, nothing that changes a bit depends on the rows."""
    tiles, tilings = max(1, ceil_div(keys, KEYS)), tilings_for(entries, heads)
    if batch_invariant:
        tilings, num_splits = tilings[-1:], num_splits or invariant_splits(tiles * KEYS)
    most = min(tiles, MOST_SPLITS, ceil_div(8 * gpu.multiprocessors, rows))
    choices = (
        [min(num_splits, tiles)]
        if num_splits
        else sorted({ceil_div(tiles, ceil_div(tiles, n + 1)) for n in range(most)})
    )
    tiling, splits = min(
        ((tiling, splits) for tiling in tilings for splits in choices),
        key=lambda one: _cost(gpu, one[0], rows * ceil_div(heads, one[0].tile_m), tiles, one[1]),
    )
    return LatentPlan(tiling._replace(read_once=rows <= DECODE_ROWS and heads <= tiling.tile_m), splits)
