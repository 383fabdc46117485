"""Which keys each row attends to, cut into runs of rows and tiles of keys."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from keysieve.batch.host import Batch
from keysieve.batch.reference import rows_of, slots_of
from keysieve.batch.rows import seen_by, slots_in
from keysieve.kernels.common.passes import slices
from keysieve.kernels.common.tiles import EVERY_HEAD, Room, Tile


class Run(NamedTuple):
    rows: slice
    tiles: Callable[[], Iterator[Tile]]


def _runs(tiles: Callable[[slice], Iterator[Tile]], first: int, end: int, step: int) -> Iterator[Run]:
    return (Run(rows, functools.partial(tiles, rows)) for rows in slices(first, end, step))


def _by_kv_head(lists: Tensor) -> list[tuple[slice, Tensor]]:
    if lists.shape[1] == 1 or not lists.stride(1):
        return [(EVERY_HEAD, lists[:, 0])]
    return [(slice(head, head + 1), lists[:, head]) for head in range(lists.shape[1])]


class Listed(NamedTuple):
    """Each source's slots, [rows, 1 or kv_heads, k]."""

    lists: Sequence[Tensor]

    def runs(self, room: Room) -> Iterator[Run]:
        step, keys = room.for_lists(max(one.shape[-1] for one in self.lists))

        def tiles(rows: slice) -> Iterator[Tile]:
            for source, slots in enumerate(self.lists):
                for kv_heads, own in _by_kv_head(slots[rows]):
                    yield from (
                        Tile(own[:, some], None, kv_heads, source, some) for some in slices(0, own.shape[1], keys)
                    )

        return _runs(tiles, 0, len(self.lists[0]), step)


class InBlocks(NamedTuple):
    """`blocks` are shaped as `Listed`'s slots. With `back`, a row also has the block of position `seen - back`."""

    batch: Batch
    page_size: int
    blocks: Tensor
    block_size: int
    back: int | None = None

    @property
    def k(self) -> int:
        return self.blocks.shape[-1] + (self.back is not None)

    def with_tail(self, blocks: Tensor, seen: Tensor) -> Tensor:
        """Some rows' lists [..., k] as int64, given the keys that they see [..., 1]. An unseen block is -1."""
        own = blocks.long().clamp(-1, self.batch.capacity(self.page_size))
        if self.back is not None:
            own = torch.cat([((seen - self.back) // self.block_size).expand(*own.shape[:-1], 1), own], -1)
        return own.where(own * self.block_size < seen, -1)

    def runs(self, room: Room) -> Iterator[Run]:
        batch, page_size, blocks, block_size, _ = self
        request, seen = seen_by(batch, len(blocks), batch.capacity(page_size))
        each = min(block_size, batch.capacity(page_size)) if batch.requests else 0
        step, keys = room.for_lists(each * self.k)

        def tiles(rows: slice) -> Iterator[Tile]:
            ends = seen[rows, None]
            for kv_heads, given in _by_kv_head(blocks[rows]):
                own = self.with_tail(given, ends)
                for some in slices(0, each * self.k, keys):
                    index = torch.arange(some.start, some.stop, device=own.device)
                    positions = own[:, index // each] * block_size + index % each
                    positions = positions.where(positions < ends, -1)
                    yield Tile(slots_in(batch.page_table, page_size, request[rows], positions), None, kv_heads, 0, some)

        return _runs(tiles, 0, len(blocks), step)


class InRange(NamedTuple):
    """`rows` that see all their keys, or the last `window`."""

    batch: Batch
    page_size: int
    rows: int
    window: int | None = None

    @property
    def reach(self) -> int:
        """The most keys of a row."""
        capacity = self.batch.capacity(self.page_size) if self.batch.requests else 0
        return min(self.window or capacity, capacity)

    def runs(self, room: Room) -> Iterator[Run]:
        """A run's rows share their tiles. It reads the lengths on the host."""
        found, table, reach = rows_of(self.batch, self.rows, self.page_size), self.batch.page_table, self.reach
        ends = torch.tensor([seen for _, seen in found], dtype=torch.int64, device=table.device)[None, :, None]
        step, keys = room.for_ranges()

        def tiles(rows: slice) -> Iterator[Tile]:
            seen = [seen for _, seen in found[rows]]
            for some in slices(max(min(seen) - reach, 0), max(seen), keys):
                positions = torch.arange(some.start, some.stop, device=table.device)
                visible = (positions < ends[:, rows]) & (positions >= ends[:, rows] - reach)
                slots = slots_of(table[found[rows.start][0]], self.page_size, positions)
                yield Tile(slots.where(visible.any(1), -1), visible)

        first = 0
        for _, own in itertools.groupby(request for request, _ in found):
            end = first + len(list(own))
            yield from _runs(tiles, first, end, step)
            first = end


class InWindows(NamedTuple):
    """The same keys, as a list for each row."""

    keys: InRange

    def runs(self, room: Room) -> Iterator[Run]:
        (batch, page_size, count, _), reach = self.keys, self.keys.reach
        (request, seen), (step, keys) = seen_by(batch, count, batch.capacity(page_size)), room.for_lists(reach)

        def tiles(rows: slice) -> Iterator[Tile]:
            for some in slices(0, reach, keys):
                positions = seen[rows, None] + torch.arange(some.start - reach, some.stop - reach, device=seen.device)
                yield Tile(slots_in(batch.page_table, page_size, request[rows], positions))

        return _runs(tiles, 0, count, step)


Attended = Listed | InBlocks | InRange | InWindows
