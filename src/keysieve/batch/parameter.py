"""A `Batch` as an operation's parameter, and as the arguments of the kernels that read it."""

from typing import Any

from keysieve.batch.host import Batch, check_extent
from keysieve.runtime import params
from keysieve.runtime.checks import MAX_SLOTS
from keysieve.runtime.signature import Array, Group, Option
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import Sizes, Value
from keysieve.runtime.triton_kernels import with_stride

BATCH = Group(
    Batch,
    {
        "page_table": Array("requests columns"),
        "lengths": Array("requests"),
        "query_starts": Array("requests+1", optional=True),
        "max_queries": Option(int, optional=True, varies=True),
        "compression": Option(int),
        "visible": Array("rows", optional=True),
    },
)

STRUCT = params.Struct(
    "BATCH",
    table=params.integers(2),
    lengths=params.integers(1),
    starts=params.integers(1),
    visible=params.integers(1),
    requests=params.WORD,
    rows_each=params.WORD,  # without `starts`
    capacity=params.WORD,
)


class PagedBatch:
    """The parameter `batch` of a `Call`, over a cache with pages of `page_size`.

    An entry of the table stands for `entry_keys` keys. If those are less than a page, it numbers such parts of pages.
    """

    most_rows_per_request = MAX_SLOTS

    def __init__(self, batch: Any, page_size: int, entry_keys: int | None = None) -> None:
        self._batch, self.page_size, self.entry_keys = batch, page_size, entry_keys or page_size
        self.table, self.compression = batch.page_table, batch.compression
        self.ragged = batch.query_starts is not None
        self.even = not self.ragged and batch.visible is None
        self.operands = (batch.page_table, batch.lengths, batch.query_starts, batch.visible)

    def capacity(self, sizes: Sizes) -> int:
        capacity: int = sizes.columns * self.page_size
        return capacity

    def rows_per_request(self, sizes: Sizes) -> int:
        """The rows that a plan should expect of one request."""
        if self.ragged and sizes.batch_max_queries is not None:
            return int(sizes.batch_max_queries)
        return ceil_div(sizes.rows, sizes.requests or 1)

    def cuda_fields(self) -> dict[str, Any]:
        """For `STRUCT`."""
        batch, (requests, columns) = self._batch, self.table.shape
        return {
            "table": self.table,
            "lengths": batch.lengths,
            "starts": batch.query_starts,
            "visible": batch.visible,
            "requests": requests,
            "rows_each": 0 if self.ragged else Value("s.rows") // requests,
            "capacity": columns * self.entry_keys,
        }

    def triton_arguments(self) -> dict[str, Any]:
        """For the kernels that call device.py."""
        batch, (requests, columns) = self._batch, self.table.shape
        vectors = (*with_stride(batch.lengths), *with_stride(batch.query_starts), *with_stride(batch.visible))
        return {
            "table": self.table,
            "batch": (requests, *vectors),
            "capacity": columns * self.entry_keys,
            "rows": Value("s.rows"),
            "COMPRESSION": self.compression,
        }


def check_sizes(batch: Any, page_size: int, sizes: Sizes) -> None:
    check_extent(sizes.rows, sizes.requests, batch.query_starts is not None, sizes.columns * page_size)
