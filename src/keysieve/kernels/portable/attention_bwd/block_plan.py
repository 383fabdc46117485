"""The two kernels' tiles, from the heads and dims alone."""

from typing import NamedTuple

from keysieve.runtime.sizes import dot_side, power_of_two_above

LEAST_BLOCK = 32  # smaller ones would leave most of a tile empty


class KeyTiles(NamedTuple):
    """The part of a `Shape` that decides the dKV items."""

    kv_heads: int
    group: int
    block_size: int
    keys: int


class Shape(NamedTuple):
    """A step multiplies `block_m` tile rows by `keys`. Ranges have a `block_size` of 0."""

    kv_heads: int
    group: int
    dim: int
    value_dim: int
    page_size: int
    block_size: int
    dim_block: int
    value_block: int
    block_m: int
    keys: int
    warps: int
    stages: int


def shapes(
    large_smem: bool, kv_heads: int, group: int, dim: int, value_dim: int, page_size: int, block_size: int
) -> tuple[Shape, Shape]:
    """By row, and by key."""
    blocks = dot_side(dim), dot_side(value_dim)
    # Each is as large as fits in registers, and then in the shared memory of the smallest GPUs.
    halvings = (max(blocks) > 128) + (not large_smem)
    stages = 5 if large_smem else 2  # Triton shares them among a tile's address and its values: 5 give three buffers

    def shape(block_m: int, keys: int, warps: int) -> Shape:
        keys = min(keys, power_of_two_above(block_size or keys))
        return Shape(kv_heads, group, dim, value_dim, page_size, block_size, *blocks, block_m, keys, warps, stages)

    dq = shape(32 if group > 16 else 16, 32 if halvings else 64, 4) if block_size else shape(128 >> halvings, 32, 8)
    return dq, shape(32, 128 >> halvings, 8)
