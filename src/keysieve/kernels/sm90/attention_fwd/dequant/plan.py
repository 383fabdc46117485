"""When a call's FP8 keys are dequantised to a workspace, and how large that is, as a pure function of shapes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from keysieve.kernels.common.passes import ALLOCATOR_SLACK
from keysieve.kernels.common.splits import PARTIALS_BYTES
from keysieve.kernels.sm90.attention_fwd.plan import DECODE_ROWS
from keysieve.runtime.sizes import ceil_div

THREADS = 1024
MOST_WORDS = 16384  # of marks
SHARED_BYTES = 8 * MOST_WORDS + 4 * THREADS // 32
LEAST_ROWS, LEAST_HEADS = DECODE_ROWS + 1, 17
PAGE_SIZE = 64  # of the copy
# How often a key must be listed, on average, to repay its copy. Query groups gain less on each.
READS, GROUPED_READS = 8, 24


class Workspace(NamedTuple):
    """The caches' marks take `words` words, and the copy has `room` keys."""

    words: int
    room: int

    def describe(self) -> str:
        return f"a bf16 copy of at most {self.room:,} keys"


def run_of(page_sizes: Sequence[int]) -> int:
    """The slots that are marked and copied together. They lie in one page, as a cache's others may be unmapped."""
    return math.gcd(PAGE_SIZE, *page_sizes)


def plan_workspace(slots: int, run: int, dim: int, worth: int, other_bytes: int) -> Workspace | None:
    """For caches of `slots` in all. It pays for at most `worth` keys, and the call needs `other_bytes` of scratch."""
    words = ceil_div(slots // run, 32)
    if not 0 < words <= MOST_WORDS or 2 * other_bytes > PARTIALS_BYTES:
        return None
    fitting = (PARTIALS_BYTES - other_bytes - 4 * words - ALLOCATOR_SLACK) // (2 * dim)
    room = min(ceil_div(slots, PAGE_SIZE), min(fitting, worth) // PAGE_SIZE) * PAGE_SIZE
    return Workspace(words, room) if room else None
