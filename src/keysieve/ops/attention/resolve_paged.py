"""The parameters, checks and back ends of block and paged attention."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from keysieve.batch import parameter as batches
from keysieve.batch.host import Batch, check_batch
from keysieve.batch.reference import rows_of
from keysieve.caches.kv import KVCache, kv_cache
from keysieve.ops.attention import reference as definition
from keysieve.ops.attention.checks import OPTIONS, QUERIES, check_options, check_queries
from keysieve.ops.attention.portable import operands as portable
from keysieve.ops.attention.portable.paged_launch import PortablePaged
from keysieve.ops.attention.reach import Reach
from keysieve.ops.attention.sm90 import launch as sm90
from keysieve.results import AttentionState
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, reference
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Option
from keysieve.runtime.symbols import Sizes


def _check_paged(
    q: Tensor,
    cache: KVCache,
    batch: Batch,
    blocks: Tensor | None,
    block_size: int,
    window: int | None,
    scale: float,
    sinks: Tensor | None,
    num_splits: int | None,
    batch_invariant: bool,
    out: AttentionState,
) -> None:
    checks.instance("cache", cache, KVCache)
    check_queries(q, cache, "the ")
    check_batch(batch, q)
    if blocks is not None:
        checks.tensor("blocks", blocks, (q.shape[0], cache.kv_heads, "k"), checks.INTEGERS, q.device)
        checks.integer("blocks' k", blocks.shape[2], 0, limit=checks.MAX_K)
    checks.integer("block_size", block_size, 1, limit=checks.MAX_BLOCK_SIZE)
    checks.optional_integer("window", window, 1)
    check_options(q, cache, scale, sinks, num_splits, batch_invariant, out)


class _AloneOrTogether:
    """Hopper's kernel takes one row at a time. Where rows share keys, the Triton kernel reads them once for all."""

    def __init__(self, call: Call) -> None:
        self._alone = sm90.HopperAttention(call)
        self._together = PortablePaged(call, call.copies.in_vectors(call.out.out))  # both write to any copy
        self._reach, self._invariant = Reach.of(call), call.batch_invariant

    def plan(self, sizes: Sizes) -> Sequence[Step]:
        together = self._reach.shares_keys(self._together.batch.rows_per_request(sizes), self._invariant)
        return (self._together if together else self._alone).plan(sizes)

    def variants(self) -> Iterable[Launch]:
        return [
            *self._alone.variants(),
            *(self._together.variants() if self._reach.shares_keys(2, self._invariant) else ()),
        ]


def _paged_by_reference(
    q: Tensor,
    cache: KVCache,
    batch: Batch,
    blocks: Tensor | None,
    block_size: int,
    window: int | None,
    scale: float,
    sinks: Tensor | None,
    num_splits: int | None,
    batch_invariant: bool,
    out: AttentionState,
) -> None:
    for row, (request, seen) in enumerate(rows_of(batch, len(q), cache.page_size)):
        pages = batch.page_table[request : request + 1].flatten()
        if blocks is None:
            state = definition.attend_window(q[row], cache, pages, seen, window or seen, scale, sinks)
        else:
            state = definition.attend_blocks(q[row], cache, pages, seen, blocks[row], block_size, scale, sinks)
        out.out[row], out.lse[row] = state


PAGED = Operation(
    "paged_attention",
    {
        "q": QUERIES,
        "cache": kv_cache(),
        "batch": batches.BATCH,
        "blocks": Array("rows _ _", optional=True),
        "block_size": Option(int),
        "window": Option(int, optional=True),
        **OPTIONS,
    },
    _check_paged,
    [
        Backend("sm90", "hopper", _AloneOrTogether, sm90.declines),
        Backend("portable", "gpu", PortablePaged, portable.declines),
        reference(_paged_by_reference),
    ],
    lambda call, sizes: batches.check_sizes(call.batch, call.cache.k.shape[1], sizes),
)
