"""When neighbouring rows form query groups, as a pure function of shapes."""

from typing import NamedTuple

from keysieve.kernels.common.splits import PARTIALS_BYTES
from keysieve.kernels.sm90.attention_fwd.plan import ATOM_DIMS, DECODE_ROWS, KEYS, WIDE, Entries
from keysieve.runtime.sizes import ceil_div, power_of_two_above

THREADS = 512
# A key of the union costs more than a key of one row. It pays while the union has at most this share of the rows' keys.
WORTH_PERCENT = 62
STATUS_BYTES = 16
KV_KEYS = 32  # of a tile, and of a word of a mask
KV_STAGES = 5  # Triton shares them among a tile's slots and its keys: 5 give three buffers
_MOST_HEADS = 16
_LEAST_K, _MOST_K = 512, 4096
LEAST_ROWS, _MOST_GROUPS = DECODE_ROWS + 1, 0xFFFF
_MOST_CELLS = 16384
_MOST_KV_DIM = 128


class Grouping(NamedTuple):
    """Groups of `size` rows, whose union has at most `room` keys. A thread inserts `per_thread` at once."""

    size: int
    room: int
    per_thread: int
    latent: bool

    @property
    def cell_bytes(self) -> int:
        """A cell holds a slot, and a bit for each row."""
        return 4 if self.size <= 8 else 8

    @property
    def masks(self) -> int:
        """Of a tile: one for each 8 tile rows, or for each row if those are more."""
        return max(WIDE // 8, self.size)

    @property
    def cells(self) -> int:
        return min(_MOST_CELLS, power_of_two_above(max(2 * self.room, 4 * THREADS)))

    @property
    def shared_bytes(self) -> int:
        """The size of `SharedStorage` in index_union.cu."""
        return self.cell_bytes * self.cells + 2 * self.room + 8 * THREADS // 32

    @property
    def mask_words(self) -> int:
        return self.room * self.masks // 32

    def scratch_bytes(self, rows: int) -> int:
        return ceil_div(rows, self.size) * (4 * self.room + 4 * self.mask_words + STATUS_BYTES)

    def takes(self, rows: int) -> bool:
        return LEAST_ROWS <= rows <= self.size * _MOST_GROUPS and self.scratch_bytes(rows) < PARTIALS_BYTES

    def describe(self) -> str:
        return f"groups of {self.size} rows that choose at most {self.room:,} keys"


def declines(entries: Entries, group: int, k: int) -> str | None:
    if group > _MOST_HEADS or not _LEAST_K <= k <= _MOST_K:
        return f"it takes at most {_MOST_HEADS} heads for each KV head, and a k of {_LEAST_K} to {_MOST_K}"
    if not entries.latent and ATOM_DIMS * max(entries.key_atoms, entries.value_atoms) > _MOST_KV_DIM:
        return f"it takes keys and values of at most {_MOST_KV_DIM} dims"
    return None


def plan_groups(group: int, k: int, latent: bool = True) -> Grouping:
    """A query group's heads of one KV head fill a wide tile. The largest groups need more of the table."""
    size = WIDE // max(8 if latent else 4, power_of_two_above(group))
    room = min(_MOST_CELLS // 4 * (2 if size <= 8 else 3), ceil_div(size * k * WORTH_PERCENT, 100 * KEYS) * KEYS)
    return Grouping(size, room, min(4, ceil_div(k, THREADS)), latent)
