"""The block scorer's launch configuration, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysieve.runtime.gpu import MAX_SPLITS, Gpu
from keysieve.runtime.sizes import ceil_div, dot_side, power_of_two_above

_BEYOND_L2 = 1 << 19  # keys; it then pays to read each for twice as many queries
_BLOCKS_PER_WAVE = 32  # a shorter run spends too much of its time loading queries and filling the pipeline


class BlockPlan(NamedTuple):
    """A program scores `block_m` (row, head) pairs against one of `splits` runs of their blocks, `keys` at a time."""

    block_m: int
    keys: int
    dim_block: int
    splits: int
    warps: int
    stages: int

    def describe(self) -> str:
        return f"{self.block_m}-query × {self.keys}-key tiles, {self.splits}-way split"


def plan_blocks(
    gpu: Gpu,
    rows: int,
    rows_per_request: int,
    heads: int,
    dim: int,
    capacity: int,
    block_size: int,
    num_splits: int | None = None,
    lse: bool = False,
) -> BlockPlan:
    """A score's bits depend on the MMA instruction and the key tile, so neither depends on the rows.

    That is why decode pads its tile to 64 rows, the least that WGMMA takes, and each warp always holds whole rows.
    With `mma.sync` the warps share a row's keys as the tile's shape has it, which only a maximum does not show.
    """
    dim_block = max(32, power_of_two_above(dim))
    narrow, each = dim_block <= 128, max(1, min(rows_per_request, rows))
    keys, queries = min(dot_side(block_size), 128 if narrow else 64), each * heads
    if gpu.large_smem:
        block_m = 128 if narrow and queries > 64 else 64
        if narrow and queries >= 512 and capacity >= _BEYOND_L2:
            block_m = 256
    else:
        block_m = 64 if lse else 16 if queries <= 16 else 128 if narrow and queries >= 512 else 64
    blocks, per_sm = ceil_div(capacity, block_size), 1 if block_m == 256 else 2
    if num_splits is None:
        tiles, wave = ceil_div(rows, each) * ceil_div(each * heads, block_m), per_sm * gpu.multiprocessors
        # Whole waves of programs: more of them even out unequal rows.
        waves = max(1, min(tiles * blocks // (wave * _BLOCKS_PER_WAVE), 2 if block_m == 256 else 16))
        num_splits = waves * wave // tiles
    splits = max(1, min(num_splits, blocks, MAX_SPLITS))
    # Triton shares the stages between the page's id and its keys: 5 give three buffers, and 3 give two. Up to 128
    # rows, two programs fit on an SM, so that one reduces while the other multiplies.
    stages = (5 if gpu.large_smem and block_m != 128 else 3) if narrow else 2
    return BlockPlan(block_m, keys, dim_block, splits, 8 // per_sm, stages)
