"""Which keys a row of `block_attention` or `paged_attention` attends to."""

from typing import NamedTuple

from keysieve.runtime.backends import Call
from keysieve.runtime.checks import MAX_KEYS


class Reach(NamedTuple):
    """The keys of a row: `k` blocks of `block_size`, or with no block size, its last `window`."""

    block_size: int | None = None
    k: int = 0
    window: int = MAX_KEYS

    @classmethod
    def of(cls, call: Call) -> "Reach":
        if call.blocks is not None:
            return cls(call.block_size, call.blocks.shape[2])
        return cls(window=min(call.window or MAX_KEYS, MAX_KEYS))

    def shares_keys(self, rows_per_request: int, batch_invariant: bool) -> bool:
        """Whether several rows may be attended together."""
        return self.block_size is None and rows_per_request > 1 and not batch_invariant

    def most_keys(self, capacity: int, batch_invariant: bool) -> int:
        if self.block_size is not None:
            return self.k * self.block_size
        return self.window if batch_invariant else min(self.window, capacity)
