"""The scoring launch configuration and the scratch budget, as pure functions of shapes and device facts."""

import functools
from dataclasses import dataclass

from keysieve.runtime.device import Gpu
from keysieve.runtime.sizes import ceil_div, power_of_two_above, power_of_two_below

DEFAULT_SCRATCH_BYTES = 256 << 20
KEYS_PER_STEP = 64
MAX_HEAD_BLOCK = 64
MAX_ROWS_PER_TILE = 8
MAX_SPLITS = 65535
_ALLOCATOR_SLACK = 4096  # torch rounds each of the scratch tensors up to 512 bytes


@dataclass(frozen=True)
class ScorePlan:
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


@functools.lru_cache(maxsize=4096)
def plan_scores(gpu: Gpu, rows: int, rows_per_request: int, capacity: int, heads: int, dim: int) -> ScorePlan:
    """The head block depends on the heads alone: it fixes the order of the sum, and so a score's bits."""
    head_block = min(max(16, power_of_two_above(heads)), MAX_HEAD_BLOCK)
    dim_block = max(32, power_of_two_above(dim))
    roomy = gpu.tuned and dim_block <= 128 and heads <= head_block
    tile_rows = min(power_of_two_below(rows_per_request), (128 if roomy else 64) // head_block, MAX_ROWS_PER_TILE)
    # More splits even out rows of unequal length; each costs a load of the queries.
    programs = (8 if rows_per_request <= MAX_ROWS_PER_TILE else 16) * gpu.multiprocessors
    splits = max(1, min(ceil_div(programs, ceil_div(rows, tile_rows)), capacity // (4 * KEYS_PER_STEP), MAX_SPLITS))
    return ScorePlan(tile_rows, KEYS_PER_STEP, head_block, dim_block, splits, stages=5 if roomy else 2)


def scratch_width(capacity: int) -> int:
    """Score rows are padded to 16 bytes, so that the selection reads them as vectors."""
    return ceil_div(capacity, 4) * 4


def rows_per_pass(rows: int, capacity: int, query_bytes: int, scratch_bytes: int) -> int:
    """How many rows `select_tokens` takes at once: as few passes as fit, all of about one size."""
    row_bytes = 4 * scratch_width(capacity) + query_bytes + 8
    fit = (scratch_bytes - _ALLOCATOR_SLACK) // row_bytes
    if fit < 1:
        needed = row_bytes + _ALLOCATOR_SLACK
        raise ValueError(f"scratch_bytes is {scratch_bytes}; a capacity of {capacity} keys takes at least {needed}")
    if rows <= fit:
        return max(rows, 1)
    step = MAX_ROWS_PER_TILE if fit >= 4 * MAX_ROWS_PER_TILE else 1
    return ceil_div(ceil_div(rows, ceil_div(rows, fit // step * step)), step) * step
