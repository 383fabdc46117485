"""A call's one or two latent caches as the single bf16 table that Hopper's kernels read."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from keysieve.caches.latent import LatentCache
from keysieve.formats.slots import in_cache
from keysieve.kernels.common.passes import slices
from keysieve.kernels.common.tiles import Tile
from keysieve.runtime.device import is_capturing

# The most keys of a frozen cache that are copied at once. Beside a trained cache, each also has accumulators.
_ROOM, LEAST_ROOM = 1 << 18, 1 << 16
_READ_AT_ONCE = 1 << 15


class KeyTable:
    """The caches lie end to end, dequantised. A lone bf16 one is its own table.

    A frozen cache may be a server's whole one. If it is too large to copy, its region holds the keys that some rows
    list. Finding the distinct ones waits for the device, outside a graph.
    """

    def __init__(self, caches: Sequence[LatentCache], trained: Sequence[bool]) -> None:
        first, self._caches = caches[0].buffer, caches
        self._room = LEAST_ROOM if any(trained) else _ROOM
        self._is_view = len(caches) == 1 and caches[0].format == "bf16" and (trained[0] or first.is_contiguous())
        slots = [len(cache.buffer) * cache.page_size for cache in caches]
        self._is_whole = [
            self._is_view or own or count <= self._room for count, own in zip(slots, trained, strict=True)
        ]
        self.sizes = [count if whole else self._room for count, whole in zip(slots, self._is_whole, strict=True)]
        if self._is_view:
            self.keys = first.flatten(0, 1)
            return
        self.keys = first.new_empty(sum(self.sizes), caches[0].dim, dtype=torch.bfloat16)
        for source, (cache, region) in enumerate(zip(caches, self.keys.split(self.sizes), strict=True)):
            if self._is_whole[source] and cache.format == "bf16":
                region.view(cache.buffer.shape).copy_(cache.buffer)
            elif self._is_whole[source]:
                self._fill(source, torch.arange(len(region), device=first.device))

    def _fill(self, source: int, slots: Tensor) -> None:
        region = self.keys.split(self.sizes)[source]
        for some in slices(0, len(slots), _READ_AT_ONCE):
            region[some] = self._caches[source].read(slots[some])

    def _listed(self, lists: Mapping[int, Tensor]) -> Tensor | None:
        """None if the rows list more keys than a region has room for."""
        found = []
        for source, slots in lists.items():
            live = in_cache(self._caches[source].buffer, slots)
            if not self._is_whole[source]:
                if slots.is_meta or is_capturing(slots):
                    keys, slots = slots.flatten(), torch.arange(slots.numel(), device=slots.device).view(slots.shape)
                else:
                    keys, slots = slots.where(live, -1).unique(return_inverse=True)
                if len(keys) > self._room:
                    return None
                self._fill(source, keys)
            found.append((slots.int() + sum(self.sizes[:source])).where(live, -1))
        return torch.cat(found, 1)

    def lists(self, rows: int, tiles: Sequence[Tile]) -> Iterator[tuple[slice, Tensor]]:
        """Runs of the rows, and their int32 places in `keys`, which hold until the next run is asked for."""
        if len(tiles) == 1 and self._is_whole == [True] and tiles[0].slots.dtype == torch.int32:
            yield slice(0, rows), tiles[0].slots
        elif not tiles:
            yield slice(0, rows), self.keys.new_full((rows, 1), -1, dtype=torch.int32)
        else:
            sources = sorted({tile.source for tile in tiles})
            whole = {n: torch.cat([tile.slots for tile in tiles if tile.source == n], 1) for n in sources}
            first, step = 0, rows
            while first < rows:
                some = slice(first, min(first + step, rows))
                if (places := self._listed({n: slots[some] for n, slots in whole.items()})) is not None:
                    yield some, places
                    first = some.stop
                else:
                    step //= 2
                    assert step, "a row's keys must fit in LEAST_ROOM"
