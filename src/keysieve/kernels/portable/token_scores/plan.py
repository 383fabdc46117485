"""The scoring launch configuration, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysieve.runtime.gpu import MAX_SPLITS, Gpu
from keysieve.runtime.sizes import ceil_div, dot_side, power_of_two_above, power_of_two_below

KEYS_PER_STEP = 64
MAX_HEAD_BLOCK = 64
MAX_ROWS_PER_TILE = 8


class ScorePlan(NamedTuple):
    """A program scores `rows` consecutive rows against one of `splits` shares of their keys, `keys` at a time."""

    rows: int
    keys: int
    head_block: int
    dim_block: int
    splits: int
    warps: int = 4
    stages: int = 3

    def describe(self) -> str:
        return f"{self.rows}-row × {self.keys}-key tiles, {self.splits}-way split"


def plan_scores(gpu: Gpu, rows: int, rows_per_request: int, capacity: int, heads: int, dim: int) -> ScorePlan:
    """The head block depends on the heads alone: it fixes the order of the sum, and so a score's bits."""
    head_block = min(dot_side(heads), MAX_HEAD_BLOCK)
    dim_block = max(32, power_of_two_above(dim))
    roomy = gpu.large_smem and dim_block <= 128 and heads <= head_block
    tile_rows = min(power_of_two_below(rows_per_request), (128 if roomy else 64) // head_block, MAX_ROWS_PER_TILE)
    # More splits even out rows of unequal length; each costs a load of the queries.
    programs = (8 if rows_per_request <= MAX_ROWS_PER_TILE else 16) * gpu.multiprocessors
    splits = max(1, min(ceil_div(programs, ceil_div(rows, tile_rows)), capacity // (4 * KEYS_PER_STEP), MAX_SPLITS))
    return ScorePlan(tile_rows, KEYS_PER_STEP, head_block, dim_block, splits, stages=5 if roomy else 2)
