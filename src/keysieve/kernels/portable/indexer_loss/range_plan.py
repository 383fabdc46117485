"""The tiles of the loss over ranges, and the rows that one pass takes."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from keysieve.kernels.common.passes import slices
from keysieve.runtime.gpu import Gpu
from keysieve.runtime.sizes import ceil_div, dot_side, power_of_two_above

PADDING = 128  # of a pass' rows and keys: a multiple of every tile's side
PAIRS = 1 << 26  # of a pass. T, dI and the chunks' dK take 8 bytes for each.
MOST_KEYS = PAIRS // PADDING
LEAST_ROWS_PER_REQUEST = 16  # with fewer, most of a tile would pair rows with other requests' keys
SET_UP_TILE = 32
CHUNK = 256  # rows whose part of dK one program sums


class Shape(NamedTuple):
    """A tile has `rows` × `keys`. In the gradients' kernels each of those rows takes `tile_heads` tile rows.

    That is all of its `head_block` padded heads, unless the tile has one row.
    """

    heads: int
    dim: int
    dim_block: int
    rows: int
    keys: int
    warps: int
    stages: int
    head_block: int = 1
    tile_heads: int = 1
    relu: bool = True
    group: int = 1
    page_size: int = 1


def padded(count: int) -> int:
    return ceil_div(count, PADDING) * PADDING


def fits(rows: int, keys: int) -> bool:
    """In one pass."""
    return padded(rows) * padded(max(keys, 1)) <= PAIRS


def target_shape(gpu: Gpu, heads: int, kv_heads: int, dim: int, page_size: int) -> Shape:
    """Longer dims are taken 64 at a time."""
    tile = (128, PADDING, 8, 3) if gpu.large_smem else (64, PADDING, 8, 2)
    return Shape(heads, dim, dot_side(dim) if dim <= 128 else 64, *tile, group=heads // kv_heads, page_size=page_size)


def scores_shape(gpu: Gpu, heads: int, dim: int, relu: bool) -> Shape:
    stages = 3 - (dim > 128) - (not gpu.large_smem)
    return Shape(heads, dim, dot_side(dim), 64, PADDING, 4 if gpu.large_smem and dim <= 128 else 8, stages, relu=relu)


def gradient_shapes(gpu: Gpu, heads: int, dim: int, relu: bool) -> tuple[Shape, Shape]:
    """For dQ and for dK."""
    head_block, halvings = power_of_two_above(heads), (dim > 128) + (not gpu.large_smem)

    def shape(tile_rows: int, keys: int, tile_heads: int) -> Shape:
        tile = max(1, tile_rows // head_block), keys, 8 if halvings else 4, 2 if halvings else 3
        return Shape(heads, dim, dot_side(dim), *tile, head_block, tile_heads, relu)

    dq_heads = min(head_block, 64) if halvings > 1 else head_block  # more would spill
    dq = shape(128 if halvings and gpu.large_smem else 64, 64 >> halvings, dq_heads)
    return dq, shape(64 >> halvings, 32 if halvings > 1 else 64, head_block)


def passes(request: Tensor, seen: Tensor) -> Iterator[tuple[slice, int]]:
    """Each pass' rows, and the length of its list: for each of its requests, the keys that one of those rows sees.

    Short requests share a pass, and a long one takes several. The tensors are on the CPU.
    """
    _, run, counts = request.unique_consecutive(return_inverse=True, return_counts=True)
    longest = counts.new_zeros(len(counts)).scatter_reduce_(0, run, seen, "amax")
    first = end = keys = 0
    for count, own in zip(counts.tolist(), longest.tolist(), strict=True):
        if first < end and not fits(end + count - first, keys + own):
            yield slice(first, end), keys
            first, keys = end, 0
        end, keys = end + count, keys + own
        if not fits(end - first, keys):
            step = max(1, PAIRS // padded(max(keys, 1)) // PADDING) * PADDING
            yield from ((some, int(seen[some].max())) for some in slices(first, end, step))
            first, keys = end, 0
    if first < end:
        yield slice(first, end), keys
