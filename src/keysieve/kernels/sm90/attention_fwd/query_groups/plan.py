"""When neighbouring rows form query groups, as a pure function of shapes."""

from typing import NamedTuple

from keysieve.kernels.common.splits import PARTIALS_BYTES
from keysieve.kernels.sm90.attention_fwd.plan import DECODE_ROWS, KEYS, WIDE
from keysieve.runtime.sizes import ceil_div, power_of_two_above

THREADS = 512
# A key of the union costs more than a key of one row. It pays while the union has at most this share of the rows' keys.
WORTH_PERCENT = 62
STATUS_BYTES = 16
_MOST_HEADS = 16
_LEAST_K, _MOST_K = 512, 4096
LEAST_ROWS, _MOST_GROUPS = DECODE_ROWS + 1, 0xFFFF
_MOST_ROOM = 8192


class Grouping(NamedTuple):
    """Groups of `size` rows, whose union has at most `room` keys. A thread inserts `per_thread` at once."""

    size: int
    room: int
    per_thread: int

    @property
    def cells(self) -> int:
        return power_of_two_above(max(2 * self.room, 4 * THREADS))

    @property
    def shared_bytes(self) -> int:
        """The size of `SharedStorage` in index_union.cu."""
        return 4 * self.cells + 2 * self.room + 8 * THREADS // 32

    @property
    def mask_words(self) -> int:
        """A key has a bit for each 8 tile rows."""
        return self.room * WIDE // 8 // 32

    def scratch_bytes(self, rows: int) -> int:
        return ceil_div(rows, self.size) * (4 * self.room + 4 * self.mask_words + STATUS_BYTES)

    def takes(self, rows: int) -> bool:
        return LEAST_ROWS <= rows <= self.size * _MOST_GROUPS and self.scratch_bytes(rows) < PARTIALS_BYTES

    def describe(self) -> str:
        return f"groups of {self.size} rows that choose at most {self.room:,} keys"


def declines(one_latent: bool, heads: int, k: int) -> str | None:
    if not one_latent or heads > _MOST_HEADS or not _LEAST_K <= k <= _MOST_K:
        return f"it takes one latent cache, at most {_MOST_HEADS} heads, and a k of {_LEAST_K} to {_MOST_K}"
    return None


def plan_groups(heads: int, k: int) -> Grouping:
    """A query group's heads fill a wide tile."""
    size = WIDE // max(8, power_of_two_above(heads))
    return Grouping(
        size, min(_MOST_ROOM, ceil_div(size * k * WORTH_PERCENT, 100 * KEYS) * KEYS), min(4, ceil_div(k, THREADS))
    )
