"""When and how block attention is organised by block, as a pure function of shapes and device facts."""

from typing import NamedTuple

from keysieve.kernels.common.passes import rows_that_fit
from keysieve.kernels.common.splits import PARTIALS_BYTES
from keysieve.kernels.sm90.attention_fwd.plan import DECODE_ROWS, ONLY_PROMPTS
from keysieve.runtime.sizes import power_of_two_above

WARPGROUPS, CTAS_PER_SM, REDUCE_THREADS = 2, 2, 256
LEAST_ROWS, LEAST_ROWS_PER_REQUEST = DECODE_ROWS + 1, 64
PICKS_AT_ONCE, BINS_AT_ONCE, COUNT_WORDS = 256, 512, 8
_PICK_WORDS = 6  # three as the rows list them, and three in the blocks' order
_HEAD_WORDS = 3  # beside its sums: their unit, the maximum of S and the sum of P
_SIDES = (64, 128)  # of a block's keys and values, which stay in shared memory
_KEYS_PER_HEAD = 8  # in a block. With fewer, a pick's partial result would cost about as much as its keys.
_MOST_K = 32


def declines(group: int, k: int, block_size: int, page_size: int, dims: tuple[int, int]) -> str | None:
    whole = all(side in _SIDES for side in (block_size, *dims)) and page_size % block_size == 0
    if not whole or not 0 < k <= _MOST_K or _KEYS_PER_HEAD * power_of_two_above(group) > block_size:
        return f"it takes up to {_MOST_K} blocks of 64 or 128 keys and dims in one page, {_KEYS_PER_HEAD} keys a head"
    return None


class Shape(NamedTuple):
    """What a signature fixes. A pick's `group` heads take `pick_rows` rows of a tile."""

    kv_heads: int
    group: int
    pick_rows: int
    k: int
    block_size: int
    per_page: int
    dim: int
    value_dim: int
    half_sums: bool
    fp8_cache: bool = False

    @property
    def head_vectors(self) -> int:
        """Of 16 bytes, in one head's sums for one pick."""
        return self.value_dim // (8 if self.half_sums else 4)

    @property
    def shared_bytes(self) -> int:
        """The size of `SharedStorage` in attend.cu."""
        return 2 * (self.block_size * (self.dim + self.value_dim) + WARPGROUPS * 64 * self.dim) + 12 * PICKS_AT_ONCE


class BlockPlan(NamedTuple):
    """A pass takes `step` rows."""

    step: int

    def describe(self) -> str:
        return f"each block once for every {self.step:,} rows"


def plan_by_block(shape: Shape, rows: int, requests: int, bins: int) -> BlockPlan | str:
    """There is a bin for each block of the cache and each KV head."""
    if rows < max(LEAST_ROWS, LEAST_ROWS_PER_REQUEST * requests):
        return f"{ONLY_PROMPTS}, and {LEAST_ROWS_PER_REQUEST} for each request"
    counts_bytes = 4 * COUNT_WORDS * (bins + 1)
    if not bins or 4 * counts_bytes > PARTIALS_BYTES:
        return "a count for each block of the cache would take too much of its scratch"
    pick_bytes = 4 * _PICK_WORDS + shape.group * (16 * shape.head_vectors + 4 * _HEAD_WORDS)
    return BlockPlan(rows_that_fit(rows, shape.k * shape.kv_heads * pick_bytes, 0, PARTIALS_BYTES - counts_bytes))
