"""Sorting a pass' rows by the keys that they attend to, and cutting them into the kernels' items.

The sorts are stable, so a key's gradient is summed in the same order on every run.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from keysieve.kernels.portable.attention_bwd.block_plan import KeyTiles, Shape
from keysieve.runtime.device import is_capturing
from keysieve.runtime.sizes import ceil_div

_MOST_TILE_ROWS = 8192  # of a dKV item. A block that every row chose would otherwise keep one SM for the whole pass.
_FEW_TILES = 1 << 16  # of all requests at the capacity. With more, only those that a row sees are listed.


class Items(NamedTuple):
    """int32 [items, words] and [entries], as block_kernels.py describes them."""

    words: Tensor
    order: Tensor | None


def _split(begins: Tensor, ends: Tensor, size: int, most: int, trim: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Cuts ranges into at most `most` pieces of `size`, and gives each piece's range, begin and end.

    The rest of the `most` are empty. `trim` leaves those out, unless a graph is being captured, as it waits.
    """
    counts = (ends - begins + (size - 1)) // size
    totals = counts.cumsum(0)
    if trim and not (totals.is_meta or is_capturing(totals)):
        most = int(totals[-1])
    piece = torch.arange(most, device=totals.device)
    owner = torch.searchsorted(totals, piece, right=True).clamp_(max=len(totals) - 1)
    end = ends[owner]
    begin = begins.add(counts - totals, alpha=size)[owner].add_(piece, alpha=size).minimum(end)
    return owner, begin, (begin + size).minimum(end)


def _words(*columns: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*columns), -1).flatten(0, -2).int()


@dataclasses.dataclass(frozen=True)
class Sorter:
    """For rows of `request` that have `seen` keys, among at least one request and a `capacity` of at least 1."""

    request: Tensor
    seen: Tensor
    requests: int
    capacity: int

    def _count(self, end: int) -> Tensor:
        return torch.arange(end, device=self.seen.device)

    def _dq(self, shape: Shape, bounds: Tensor, request: Tensor, most: int) -> Tensor:
        owner, begin, end = _split(bounds[:-1] * shape.group, bounds[1:] * shape.group, shape.block_m, most)
        return _words(begin, end, request[owner], self._count(shape.kv_heads)[:, None])

    def tiles(self, size: int) -> tuple[Tensor, Tensor]:
        """Each request's positions in tiles of `size`: every tile's request and first position."""
        each = ceil_div(self.capacity, size)
        if self.requests * each <= _FEW_TILES:
            tile = self._count(self.requests * each)
            return tile // each, tile % each * size
        longest = self.seen.new_ones(self.requests).scatter_reduce_(0, self.request, self.seen, "amax")
        request, first, end = _split(torch.zeros_like(longest), longest, size, self.requests * each, trim=True)
        return request, first.where(first < end, each * size)

    def _dkv(
        self,
        shape: Shape | KeyTiles,
        order: Tensor,
        entries: Sequence[Tensor],
        tiles: Sequence[Tensor],
        pairs: int,
        item_size: int | None = None,
    ) -> Items:
        """For each KV head, the `tiles` (request, first, limit) have the `entries` [begins, ends), `pairs` at most.

        A tile's entries are in the order of how much of it they see. With an `item_size`, nothing waits.
        """
        begins, ends = ((one * shape.group).expand(shape.kv_heads, -1).flatten() for one in entries)
        size = item_size or _MOST_TILE_ROWS
        most = pairs * shape.group // size + min(pairs, len(begins))
        owner, begin, end = _split(begins, ends, size, most, trim=item_size is None)
        kv_head, tile = owner // len(tiles[0]), owner % len(tiles[0])
        request, first, limit = (one[tile] for one in tiles)
        limit = limit.minimum(self.seen[order[(end - 1) // shape.group]]).where(begin < end, 0)
        return Items(_words(begin, end, request, kv_head, first, limit), order)

    @functools.cached_property
    def by_length(self) -> tuple[Tensor, Tensor]:
        """The rows' ranks in order, and that order. A request's least rank is its number × (capacity + 1)."""
        ranks, order = self.seen.add(self.request, alpha=self.capacity + 1).sort(stable=True)
        return ranks, order.int()

    def ranges_for_dq(self, shape: Shape) -> Items:
        (ranks, order), rows = self.by_length, len(self.seen)
        bounds = torch.searchsorted(ranks, self._count(self.requests + 1) * (self.capacity + 1))
        most = rows * shape.group // shape.block_m + min(rows, self.requests)
        return Items(self._dq(shape, bounds, self._count(self.requests), most), order)

    def ranges_for_dkv(self, shape: Shape, window: int) -> Items:
        (ranks, order), (request, first) = self.by_length, self.tiles(shape.keys)
        lengths = (one.clamp(max=self.capacity) for one in (first, first + (shape.keys - 1 + window)))
        entries = [torch.searchsorted(ranks, one.add(request, alpha=self.capacity + 1), right=True) for one in lengths]
        pairs = len(order) * shape.kv_heads * (ceil_div(window, shape.keys) + 1)
        return self._dkv(shape, order, entries, (request, first, first + shape.keys), pairs)

    def blocks_for_dq(self, shape: Shape) -> Items:
        rows = len(self.seen)
        most = rows * ceil_div(shape.group, shape.block_m)
        return Items(self._dq(shape, self._count(rows + 1), self.request, most), None)

    def blocks_for_dkv(
        self, shape: Shape | KeyTiles, blocks: Tensor, item_size: int | None = None
    ) -> tuple[Items, Tensor]:
        """`blocks` is [rows, kv_heads, k]. Also gives each entry's place in that."""
        size, parts = shape.block_size, ceil_div(min(shape.block_size, self.capacity), shape.keys)
        span, kv_heads = (ceil_div(self.capacity, size) + 1) * size, self._count(shape.kv_heads)[:, None]
        request_heads, starts = self.request[:, None, None] * shape.kv_heads + kv_heads, blocks.long() * size
        ranks = request_heads * span + starts + (self.seen[:, None, None] - starts).clamp(max=size) - 1
        ranks, picks = ranks.where(blocks >= 0, -1).flatten().sort(stable=True)
        request, first = self.tiles(size)
        limit = first + size
        least = (request * shape.kv_heads + kv_heads) * span + first
        entries, tiles = [torch.searchsorted(ranks, one) for one in (least, least + size)], [request, first, limit]
        if parts > 1:  # of each block
            entries = [one.repeat_interleave(parts, 1) for one in entries]
            first = first[:, None] + self._count(parts) * shape.keys
            tiles = [one.expand_as(first).flatten() for one in (request[:, None], first, limit[:, None])]
        return self._dkv(
            shape, (picks // blocks[0].numel()).int(), entries, tiles, len(picks) * parts, item_size
        ), picks
