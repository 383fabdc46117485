"""The attention launch configuration, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysieve.kernels.common.splits import invariant_splits
from keysieve.runtime.checks import MAX_HEAD_DIM
from keysieve.runtime.gpu import MAX_SPLITS, Gpu
from keysieve.runtime.sizes import ceil_div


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


def _tile(gpu: Gpu, group: int, latent: bool, packed: bool) -> tuple[int, int, int, int]:
    """Heads, keys, warps and stages. They do not depend on the rows, which batch invariance relies on."""
    if not gpu.large_smem:
        return 16, 32, 4, 1 if latent else 2
    if group > 32:
        return 64, 64, 8, 3 if latent else 2
    return (16, 32, 4, 3) if packed else (16, 64, 4, 2)


def plan_attention(
    gpu: Gpu,
    rows: int,
    heads: int,
    kv_heads: int,
    value_dim: int,
    packed: bool,
    widths: tuple[int, ...],
    num_splits: int | None = None,
    batch_invariant: bool = False,
) -> AttentionPlan:
    """`packed` says whether a source needs dequantising, and `widths` holds each one's k."""
    head_block, keys, warps, stages = _tile(gpu, heads // kv_heads, value_dim > MAX_HEAD_DIM, packed)
    tiles = max(1, sum(ceil_div(width, keys) for width in widths))
    if num_splits is not None:
        wanted = num_splits
    elif batch_invariant:
        wanted = invariant_splits(tiles * keys)
    else:
        programs = rows * kv_heads * ceil_div(heads // kv_heads, head_block)
        wanted = (1 if warps == 8 else 2) * gpu.multiprocessors // programs
    steps = ceil_div(tiles, max(1, min(wanted, MAX_SPLITS)))
    splits = ceil_div(tiles, steps)
    return AttentionPlan(head_block, keys, steps, splits, warps, stages)
