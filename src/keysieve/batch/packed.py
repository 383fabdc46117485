"""`Batch.packed`: sequences that lie end to end, in pages of one key."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keysieve.batch.host import Batch
from keysieve.caches.base import Cache
from keysieve.runtime import checks
from keysieve.runtime.explain import explainable
from keysieve.runtime.sizes import ceil_div

_SMALL_TABLE = 1 << 20  # entries
_ENTRIES_PER_KEY = 4  # of a table whose rows overlap


class PackedBatch(Batch):
    """It knows what the rows and the cache must be. Operations take the plain `Batch` that `paged` makes of it."""

    query_starts: Tensor

    def __init__(self, cu_seqlens: Tensor, max_length: int | None, queries: Tensor | None, compression: int) -> None:
        checks.tensor("cu_seqlens", cu_seqlens, ("sequences + 1",), checks.INTEGERS)
        checks.integer("cu_seqlens' length", len(cu_seqlens), 1)
        checks.optional_tensor("queries", queries, ("rows",), checks.INTEGERS, cu_seqlens.device)
        checks.integer("compression", compression, 1, limit=checks.MAX_KEYS)
        self._waits = max_length is None or (cu_seqlens.is_cpu and not is_compiling())
        lengths, name = cu_seqlens.diff(), "max_length"
        if max_length is None:
            max_length, name = max([0, *lengths.tolist()]), "the longest of cu_seqlens"
        checks.integer(name, max_length, 0, limit=checks.MAX_KEYS * compression)
        self._check_values(cu_seqlens, lengths, max_length, queries)

        bounds = cu_seqlens.int().contiguous()
        self.lengths, self.max_queries, self.compression = lengths.int(), max_length, compression
        self.query_starts, self.visible, self._width = bounds, None, max_length // compression
        if queries is not None:
            ordered = queries.contiguous()
            sequence = (torch.searchsorted(bounds, ordered, right=True) - 1).clamp(min=0)
            self.visible = ((ordered - bounds[sequence] + 1) // compression).int()
            self.query_starts = torch.searchsorted(ordered, bounds, out_int32=True)

        self._keys = self.lengths // compression
        counts = self.query_starts[-1], self._keys.sum()
        self._counts: Any = torch.stack(counts).tolist() if self._waits else counts  # of the rows and the keys
        self._checked: tuple[int, int] | None = None
        self._paged: Batch | None = None
        if self._waits:
            self._paged = self._with_table(int(self._counts[1]))
        elif self.requests * self._width <= _SMALL_TABLE:
            self._paged = self._with_table(self.requests * self._width)

    def _require(self, holds: Tensor | bool, message: str) -> None:
        """A value that the host does not wait for fails an assertion on its device."""
        if not self._waits:
            torch._assert_async(holds, message)  # type: ignore[arg-type]
        elif not holds:
            raise ValueError(message)

    def _check_values(self, bounds: Tensor, lengths: Tensor, max_length: int, queries: Tensor | None) -> None:
        self._require(
            (bounds[0] == 0) & (lengths >= 0).all() & (bounds[-1].long() < checks.MAX_SLOTS),
            "cu_seqlens do not ascend from 0; it takes each sequence's first token, and then the total",
        )
        self._require((lengths <= max_length).all(), "max_length is less than the longest of cu_seqlens")
        if queries is not None:
            self._require(
                (queries[1:] >= queries[:-1]).all(), "queries do not ascend; it takes the rows in their tokens' order"
            )
            self._require(
                ((queries >= 0) & (queries < bounds[-1])).all(),
                "queries lie outside the sequences; cu_seqlens takes each one's first token, and then the total",
            )

    @property
    def requests(self) -> int:
        return self.lengths.shape[0]

    def capacity(self, page_size: int) -> int:
        return self._width * page_size

    @functools.cached_property
    def page_table(self) -> Tensor:  # type: ignore[override]
        """A whole row for each sequence. It is made only if the caller asks for it."""
        column = torch.arange(self._width, dtype=torch.int32, device=self._keys.device)
        return (self._first_slots()[:, None] + column).masked_fill_(column >= self._keys[:, None], -1)

    def _first_slots(self) -> Tensor:
        return self._keys.cumsum(0, dtype=torch.int32) - self._keys

    def _with_table(self, most_keys: int) -> Batch:
        """The rows of its table overlap, each `step` entries after the last, so its memory follows the keys.

        A sequence that is longer than a step runs on through the table's next rows, which are requests without queries.
        """
        device, width, lengths, starts = self._keys.device, self._width, self.lengths, self.query_starts
        step = ceil_div(_ENTRIES_PER_KEY * max(most_keys, 1), max(self.requests, 1))
        if step >= width or not self.requests:
            table = self._first_slots()[:, None] + torch.arange(width, dtype=torch.int32, device=device)
        else:
            requests = self.requests + most_keys // step
            spans = (self._keys - 1).clamp(min=0) // step + 1
            ends = spans.cumsum(0)
            line = torch.arange(requests + ceil_div(width, step), device=device)
            sequence = torch.searchsorted(ends, line, right=True).clamp(max=self.requests - 1)
            within = line - (ends - spans)[sequence]
            firsts = (self._first_slots()[sequence] + within * step).int()
            entries = firsts[:, None] + torch.arange(step, dtype=torch.int32, device=device)
            table = entries.as_strided((requests, width), (step, 1))
            lengths = lengths[sequence].where(within == 0, 0)[:requests]
            starts = starts[sequence + (within > 0)][: requests + 1]
        return Batch(
            table, lengths, starts, max_queries=self.max_queries, compression=self.compression, visible=self.visible
        )

    def check_sizes(self, rows: int, pages: int, page_size: int) -> None:
        """For a call with `rows` rows, on a cache of `pages` pages."""
        if page_size != 1:
            raise ValueError(
                f"the page size is {page_size}; Batch.packed takes pages of one key, so view the keys as keys[:, None]"
            )
        if is_compiling() or self._checked != (rows, pages):
            wanted = "one for each of queries" if self.visible is not None else "cu_seqlens' last entry, the total"
            self._require(self._counts[0] == rows, f"the rows are not as many as Batch.packed takes: {wanted}")
            self._require(self._counts[1] <= pages, "the cache has fewer keys than the sequences of Batch.packed")
            if not is_compiling():
                self._checked = rows, pages

    def paged(self, rows: int, pages: int, page_size: int) -> Batch:
        self.check_sizes(rows, pages, page_size)
        return self._with_table(pages) if self._paged is None else self._paged

    @explainable
    def new_slots(self, rows: int, page_size: int) -> Tensor:
        if self.visible is not None:
            raise ValueError("new_slots takes a Batch.packed without queries, in which every key has a row")
        checks.integer("rows", rows, 0, limit=checks.MAX_SLOTS - 1)
        checks.integer("page_size", page_size, 1)
        slots: Tensor = self.paged(rows, rows, page_size).new_slots(rows, 1)
        return slots


def _sizes(q: Tensor, cache: Any) -> tuple[int, int, int]:
    """The rows, the pages and the page size. Neither argument has been checked."""
    if not isinstance(cache, Cache):
        raise TypeError(f"cache is a {type(cache).__name__}; it takes a keysieve cache")
    pages, page_size = cache.buffers[0].shape[:2]
    return checks.shape_of("q", q, ("rows", "heads", "dim"))[0], pages, page_size


def paged(batch: Batch, q: Tensor, cache: Any) -> Batch:
    """What an operation takes for the caller's `batch`."""
    return batch.paged(*_sizes(q, cache)) if type(batch) is PackedBatch else batch


def check_packed(batch: Batch, q: Tensor, cache: Any) -> None:
    """The checks of `paged`, for an operation's second cache, which shares the first one's table."""
    if type(batch) is PackedBatch:
        batch.check_sizes(*_sizes(q, cache))
