"""Which keys a row of `block_attention` or `paged_attention` attends to."""

from typing import NamedTuple

from keysieve.runtime.backends import Call
from keysieve.runtime.checks import MAX_KEYS

TAILS = ("unfinished", "own")  # a row's tail is the block of position `seen - TAILS.index(tail)`


class Reach(NamedTuple):
    """The keys of a row: `k` blocks of `block_size`, or with no block size, its last `window`.

    With a `tail`, that is the first of the k.
    """

    block_size: int | None = None
    k: int = 0
    window: int = MAX_KEYS
    tail: str | None = None

    @classmethod
    def of(cls, call: Call) -> "Reach":
        if call.blocks is not None:
            return cls(call.block_size, call.blocks.shape[2] + (call.tail is not None), tail=call.tail)
        return cls(window=min(call.window or MAX_KEYS, MAX_KEYS))

    @property
    def tail_back(self) -> int:
        """For the kernels: -1 without a tail."""
        return -1 if self.tail is None else TAILS.index(self.tail)

    def shares_keys(self, rows_per_request: int, batch_invariant: bool) -> bool:
        """Whether several rows may be attended together."""
        return self.block_size is None and rows_per_request > 1 and not batch_invariant

    def most_keys(self, capacity: int, batch_invariant: bool) -> int:
        if self.block_size is not None:
            return self.k * self.block_size
        return self.window if batch_invariant else min(self.window, capacity)
