"""The attention launch configuration, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysieve.kernels.common.splits import invariant_splits
from keysieve.runtime.gpu import MAX_SPLITS, Gpu
from keysieve.runtime.sizes import ceil_div

_WARPS_PER_SM = 8


class AttentionPlan(NamedTuple):
    """A program takes `head_block` heads of one row over `steps` tiles of `keys` keys."""

    head_block: int
    keys: int
    steps: int
    splits: int
    warps: int
    stages: int

    def describe(self) -> str:
        return f"{self.head_block}-head × {self.keys}-key tiles, {self.splits}-way split"


def _tile(gpu: Gpu, group: int, dim: int) -> tuple[int, int, int, int]:
    """Heads, keys, warps and stages. They do not depend on the rows, which batch invariance relies on."""
    if not gpu.large_smem:
        return (16, 16, 1, 5) if dim <= 128 else (16, 32, 4, 3)  # a lone warp needs no barrier for its softmax
    return (64, 64, 8, 2) if group > 32 else (16, 64, 4, 2)


def plan_attention(
    gpu: Gpu,
    rows: int,
    heads: int,
    kv_heads: int,
    dim: int,
    widths: tuple[int, ...],
    num_splits: int | None = None,
    batch_invariant: bool = False,
) -> AttentionPlan:
    """`dim` is the larger of a key's and a value's, and `widths` holds each source's k."""
    head_block, keys, warps, stages = _tile(gpu, heads // kv_heads, dim)
    tiles = max(1, sum(ceil_div(width, keys) for width in widths))
    if num_splits is not None:
        wanted = num_splits
    elif batch_invariant:
        wanted = invariant_splits(tiles * keys)
    else:
        programs = rows * kv_heads * ceil_div(heads // kv_heads, head_block)
        wanted = _WARPS_PER_SM // warps * gpu.multiprocessors // programs
    steps = ceil_div(tiles, max(1, min(wanted, MAX_SPLITS)))
    splits = ceil_div(tiles, steps)
    return AttentionPlan(head_block, keys, steps, splits, warps, stages)
