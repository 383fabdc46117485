"""The launch configuration of block and paged attention, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysieve.kernels.common.sources import Reach
from keysieve.kernels.common.splits import invariant_splits
from keysieve.runtime.gpu import Gpu
from keysieve.runtime.sizes import ceil_div, dot_side, power_of_two_above

MAX_SPLITS = 256
MAX_BLOCK_M = 64
_VALUES_PER_TILE = 8192
_PROGRAMS_PER_SM = 2


class PagedPlan(NamedTuple):
    """A program takes `block_m` tile rows over one of `splits` runs of their keys. A query has `width` a KV head."""

    block_m: int
    width: int
    keys: int
    one_page: bool
    splits: int
    warps: int
    stages: int
    end_to_end: bool = False  # whether a step may span several blocks

    def describe(self) -> str:
        shared = "; rows share each read of the keys" if self.width % self.block_m else ""
        return f"{self.block_m}-query × {self.keys}-key tiles, {self.splits}-way split{shared}"


def plan_paged(
    gpu: Gpu,
    rows: int,
    rows_per_request: int,
    heads: int,
    kv_heads: int,
    dims: tuple[int, int],
    capacity: int,
    page_size: int,
    reach: Reach,
    num_splits: int | None = None,
    batch_invariant: bool = False,
) -> PagedPlan:
    """`dims` holds those of a key and a value. Under `batch_invariant`, the rows and the capacity change no sum."""
    group, dim = heads // kv_heads, power_of_two_above(max(dims))
    each = min(rows_per_request, rows) if reach.shares_keys(rows_per_request, batch_invariant) else 1
    most = reach.most_keys(capacity, batch_invariant)
    block_m = min(dot_side(each * group), MAX_BLOCK_M if dim <= 128 else 16)
    width = group if each > 1 else ceil_div(group, block_m) * block_m
    keys = min(max(32, _VALUES_PER_TILE // dim), 128 if gpu.large_smem else 64) if block_m == 16 else 32
    end_to_end = reach.block_size is not None and reach.tail is not None
    if reach.block_size is None or end_to_end:
        steps = ceil_div(most, keys)
    else:
        keys = min(keys, dot_side(reach.block_size))
        steps = reach.k * ceil_div(reach.block_size, keys)

    if num_splits is None:
        programs = kv_heads * ceil_div(rows, each) * ceil_div(each * width, block_m)
        num_splits = invariant_splits(most) if batch_invariant else _PROGRAMS_PER_SM * gpu.multiprocessors // programs
    splits = max(1, min(num_splits, steps, MAX_SPLITS))
    one_page = page_size % keys == 0 and (reach.block_size or 0) % keys == 0
    # With an id for each key, Triton spends half the stages on loading those.
    stages = 5 if gpu.large_smem and not one_page else 3
    return PagedPlan(block_m, width, keys, one_page, splits, 4, stages, end_to_end)
