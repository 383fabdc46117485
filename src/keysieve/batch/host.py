"""The `Batch` that callers build, and its checks."""

import torch
from torch import Tensor

from keysieve.batch.new_slots import NEW_SLOTS
from keysieve.runtime import checks
from keysieve.runtime.explain import explainable


class Batch:
    """The requests of one step. It holds the caller's tensors, and kernels read them on the device.

    Args:
        page_table: [requests, pages], each request's pages in position order.
        lengths: [requests], each request's tokens, the new ones included.
        query_starts: [requests + 1], each request's rows. Without it the rows divide evenly among the requests.
        max_queries: the most rows that a request has. It tunes, so attention's last bits may depend on it.
        compression: tokens per key. Row j of a request's n sees `max(length - n + j + 1, 0) // compression` keys.
        visible: [rows], the number of keys that each row sees, in place of that formula.
    """

    def __init__(
        self,
        page_table: Tensor,
        lengths: Tensor,
        query_starts: Tensor | None = None,
        *,
        max_queries: int | None = None,
        compression: int = 1,
        visible: Tensor | None = None,
    ) -> None:
        self.page_table = page_table
        self.lengths = lengths
        self.query_starts = query_starts
        self.max_queries = max_queries
        self.compression = compression
        self.visible = visible
        _check_own(self)

    @classmethod
    def packed(
        cls, cu_seqlens: Tensor, max_length: int | None = None, *, queries: Tensor | None = None, compression: int = 1
    ) -> "Batch":
        """Sequences that lie end to end, with a row for each token. Caches view [keys, 1, ...], and a slot is an index.

        Args:
            cu_seqlens: [sequences + 1], each sequence's first token, and then the total.
            max_length: at least the tokens of the longest. Without it the call waits for the device.
            queries: [rows], ascending, the tokens that have a row here. The caches still hold every key.
            compression: tokens per key. A sequence then has `length // compression` keys, and those lie end to end.
        """
        from keysieve.batch.packed import PackedBatch  # which derives from this class

        return PackedBatch(cu_seqlens, max_length, queries, compression)

    @property
    def requests(self) -> int:
        return self.page_table.shape[0]

    def capacity(self, page_size: int) -> int:
        """The most keys that a request can hold."""
        return self.page_table.shape[1] * page_size

    @explainable
    def new_slots(self, rows: int, page_size: int) -> Tensor:
        """Where the key of each of the step's `rows` goes, as int32 [rows], for a cache's `write`.

        It is -1 for a row that is padding, lies past the capacity, or under `compression` completes no key.
        `visible` has no bearing on it.
        """
        checks.integer("rows", rows, 0, limit=checks.MAX_SLOTS - 1)
        checks.integer("page_size", page_size, 1, limit=checks.MAX_SLOTS - 1)
        _check_own(self)
        if self.query_starts is None and (rows % self.requests if self.requests else rows):
            raise ValueError(f"rows is {rows}, which do not divide among {self.requests} requests; give query_starts")
        out = self.page_table.new_empty(rows, dtype=torch.int32)
        NEW_SLOTS.run(self.page_table, self.lengths, self.query_starts, page_size, self.compression, out)
        return out


def _check_own(batch: Batch) -> None:
    checks.tensor("page_table", batch.page_table, ("requests", "pages"), checks.INTEGERS)
    requests, device = batch.requests, batch.page_table.device
    checks.tensor("lengths", batch.lengths, (requests,), checks.INTEGERS, device)
    checks.optional_tensor("query_starts", batch.query_starts, (requests + 1,), checks.INTEGERS, device)
    checks.optional_tensor("visible", batch.visible, ("rows",), checks.INTEGERS, device)
    checks.integer("compression", batch.compression, 1, limit=checks.MAX_KEYS)
    checks.optional_integer("max_queries", batch.max_queries, 0)


def check_batch(batch: Batch, q: Tensor) -> None:
    """Checks that `batch` can describe the rows of `q`. `check_extent` does the rest."""
    checks.instance("batch", batch, Batch)
    _check_own(batch)  # its attributes may have been replaced
    checks.tensor("batch.page_table", batch.page_table, ("requests", "pages"), checks.INTEGERS, q.device)
    checks.optional_tensor("batch.visible", batch.visible, (q.shape[0],), checks.INTEGERS, q.device)


def check_extent(rows: int, requests: int, ragged: bool, capacity: int) -> None:
    if not ragged and (rows % requests if requests else rows):
        raise ValueError(f"q has {rows} rows, which do not divide among {requests} requests; give batch.query_starts")
    _check_capacity(capacity)


def checked_capacity(batch: Batch, page_size: int) -> int:
    """Just enough checking to allocate a result."""
    checks.instance("batch", batch, Batch)
    capacity = batch.capacity(page_size)
    _check_capacity(capacity)
    return capacity


def _check_capacity(capacity: int) -> None:
    if capacity > checks.MAX_KEYS:
        checks.integer("the capacity (batch.page_table's width × page size)", capacity, 0, limit=checks.MAX_KEYS)
