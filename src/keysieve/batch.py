"""Which keys each row may see."""

from torch import Tensor

from keysieve import checks
from keysieve.runtime.fields import strided
from keysieve.runtime.sizes import ceil_div

BATCH_FIELDS = 23


class Batch:
    """The requests of one step. It holds the caller's tensors, and kernels read them on the device.

    Args:
        page_table: [requests, pages], each request's pages in position order.
        lengths: [requests], each request's tokens, the new ones included.
        query_starts: [requests + 1], each request's rows. Without it the rows divide evenly among the requests.
        max_queries: the most rows that a request has. A tuning hint that never affects a result.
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
        checks.tensor("page_table", page_table, ("requests", "pages"), checks.INTEGERS)
        requests, device = page_table.shape[0], page_table.device
        checks.tensor("lengths", lengths, (requests,), checks.INTEGERS, device)
        checks.optional_tensor("query_starts", query_starts, (requests + 1,), checks.INTEGERS, device)
        checks.optional_tensor("visible", visible, ("rows",), checks.INTEGERS, device)
        checks.integer("compression", compression, 1, checks.MAX_KEYS)
        checks.optional_integer("max_queries", max_queries, 0)
        self.page_table = page_table
        self.lengths = lengths
        self.query_starts = query_starts
        self.max_queries = max_queries
        self.compression = compression
        self.visible = visible

    @property
    def requests(self) -> int:
        return self.page_table.shape[0]

    def capacity(self, page_size: int) -> int:
        """The most keys that a request can hold."""
        return self.page_table.shape[1] * page_size


def check_batch(batch: Batch, q: Tensor, page_size: int) -> None:
    """Checks that `batch` describes the rows of `q`."""
    checks.instance("batch", batch, Batch)
    rows, requests = q.shape[0], batch.requests
    checks.tensor("batch.page_table", batch.page_table, ("requests", "pages"), checks.INTEGERS, q.device)
    checks.optional_tensor("batch.visible", batch.visible, (rows,), checks.INTEGERS, q.device)
    if batch.query_starts is None and (rows % requests if requests else rows):
        raise ValueError(f"q has {rows} rows, which do not divide among {requests} requests; give batch.query_starts")
    checks.integer("the capacity (batch.page_table's width × page size)", batch.capacity(page_size), 0, checks.MAX_KEYS)


def batch_tensors(batch: Batch) -> dict[str, Tensor | None]:
    return {
        "batch.page_table": batch.page_table,
        "batch.lengths": batch.lengths,
        "batch.query_starts": batch.query_starts,
        "batch.visible": batch.visible,
    }


def flatten(batch: Batch) -> tuple[Tensor, Tensor, Tensor | None, int | None, int, Tensor | None]:
    """The batch as a torch operator can take it."""
    return batch.page_table, batch.lengths, batch.query_starts, batch.max_queries, batch.compression, batch.visible


def batch_fields(batch: Batch, rows: int, page_size: int) -> tuple[int, ...]:
    """The batch as batch.cuh takes it."""
    return (
        *strided(batch.page_table), *strided(batch.lengths), *strided(batch.query_starts), *strided(batch.visible),
        batch.requests, rows // max(batch.requests, 1), batch.capacity(page_size),
    )  # fmt: skip


def rows_per_request(batch: Batch, rows: int) -> int:
    """The rows that a plan should expect of one request."""
    if batch.query_starts is not None and batch.max_queries is not None:
        return batch.max_queries
    return ceil_div(rows, max(batch.requests, 1))
