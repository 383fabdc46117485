"""The parameters, checks and back ends of sparse, block and paged attention."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from keysieve import formats
from keysieve.batch import parameter as batches
from keysieve.batch.host import Batch, check_batch
from keysieve.batch.reference import rows_of
from keysieve.caches.kv import KVCache, kv_cache
from keysieve.caches.latent import LatentCache
from keysieve.caches.write import key_cache
from keysieve.ops.attention import reference as definition
from keysieve.ops.attention.portable import operands as portable
from keysieve.ops.attention.portable.paged_launch import PortablePaged
from keysieve.ops.attention.portable.sparse_launch import PortableSparse
from keysieve.ops.attention.reach import Reach
from keysieve.ops.attention.sm90 import launch as sm90
from keysieve.ops.merge.states import SINKS, STATE, check_state
from keysieve.results import AttentionState
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, reference
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Group, Leaf, Option
from keysieve.runtime.symbols import Sizes

Cache = LatentCache | KVCache
AXES = ("rows", "heads", "dim")

_QUERIES = Array("rows _ _", vectors=True)
_OPTIONS: dict[str, Leaf | Group] = {
    "scale": Option(float),
    "sinks": SINKS,
    "num_splits": Option(int, optional=True),
    "batch_invariant": Option(bool),
    "out": STATE,
}


def _dims(cache: Cache) -> tuple[int, int, int]:
    return cache.kv_heads if isinstance(cache, KVCache) else 1, cache.dim, cache.value_dim


def _check_queries(q: Tensor, cache: Cache, whose: str) -> None:
    buffer = cache.k if isinstance(cache, KVCache) else cache.buffer
    quantized_dtypes = checks.HALVES if isinstance(cache, KVCache) else (torch.bfloat16,)
    dtypes = quantized_dtypes if formats.named(cache.format).quantized else (buffer.dtype,)
    checks.tensor(f"q, for {whose}cache,", q, ("rows", "heads", cache.dim), dtypes, buffer.device)
    if q.shape[1] % (kv_heads := _dims(cache)[0]):
        raise ValueError(f"q has {q.shape[1]} heads; it takes a multiple of the cache's {kv_heads} KV heads")


def _check_scale(scale: float, cache: Cache) -> None:
    """Kernels take one fp32 factor, which also makes the logits base 2."""
    most = checks.FP32.max / 2
    checks.number("scale", scale, most=most)
    key_scale = cache.k_scale if isinstance(cache, KVCache) else cache.scale
    checks.number("scale × the cache's key scale", scale * key_scale, most=most)


def _check_options(
    q: Tensor,
    cache: Cache,
    scale: float,
    sinks: Tensor | None,
    num_splits: int | None,
    batch_invariant: bool,
    out: AttentionState,
) -> None:
    _check_scale(scale, cache)
    checks.optional_integer("num_splits", num_splits, 1)
    checks.flag("batch_invariant", batch_invariant)
    check_state(out, sinks, (*q.shape[:2], cache.value_dim), q.device)


def _check_sparse(
    q: Tensor,
    cache: Cache,
    slots: Tensor,
    extra_cache: Cache | None,
    extra_slots: Tensor | None,
    scale: float,
    sinks: Tensor | None,
    num_splits: int | None,
    batch_invariant: bool,
    out: AttentionState,
) -> None:
    _check_queries(q, cache, "the ")
    checks.tensor("slots", slots, (q.shape[0], "k"), checks.INTEGERS, q.device)
    if extra_cache is not None:
        if (got := _dims(extra_cache)) != _dims(cache):
            raise ValueError(
                f"extra's cache has (KV heads, key dim, value dim) {got}; it takes the cache's {_dims(cache)}"
            )
        _check_queries(q, extra_cache, "extra's ")
        _check_scale(scale, extra_cache)
        checks.tensor("extra's slots", extra_slots, (q.shape[0], "k"), checks.INTEGERS, q.device)
    _check_options(q, cache, scale, sinks, num_splits, batch_invariant, out)


def _sparse_by_reference(
    q: Tensor,
    cache: Cache,
    slots: Tensor,
    extra_cache: Cache | None,
    extra_slots: Tensor,
    scale: float,
    sinks: Tensor | None,
    num_splits: int | None,
    batch_invariant: bool,
    out: AttentionState,
) -> None:
    for row in range(len(q)):
        sources = [(cache, slots[row])] + ([] if extra_cache is None else [(extra_cache, extra_slots[row])])
        out.out[row], out.lse[row] = definition.attend(q[row], sources, scale, sinks)


def _sparse(name: str, cache: Group, extra_cache: Group) -> Operation:
    sources: dict[str, Leaf | Group] = {
        "cache": cache,
        "slots": Array("rows _", vectors=True),
        "extra_cache": extra_cache,
        "extra_slots": Array("rows _", optional=True, vectors=True),
    }
    backends = [
        Backend("sm90", "hopper", sm90.HopperAttention, sm90.declines),
        Backend("portable", "gpu", PortableSparse, portable.declines),
        reference(_sparse_by_reference),
    ]
    return Operation(name, {"q": _QUERIES, **sources, **_OPTIONS}, _check_sparse, backends)


SPARSE_LATENT = _sparse(
    "sparse_attention_latent", key_cache(LatentCache), key_cache(LatentCache, "extra_pages", optional=True)
)
SPARSE_KV = _sparse("sparse_attention_kv", kv_cache(), kv_cache("extra_pages", optional=True))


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
    _check_queries(q, cache, "the ")
    check_batch(batch, q)
    if blocks is not None:
        checks.tensor("blocks", blocks, (q.shape[0], cache.kv_heads, "k"), checks.INTEGERS, q.device)
        checks.integer("blocks' k", blocks.shape[2], 0, limit=checks.MAX_K)
    checks.integer("block_size", block_size, 1, limit=checks.MAX_BLOCK_SIZE)
    checks.optional_integer("window", window, 1)
    _check_options(q, cache, scale, sinks, num_splits, batch_invariant, out)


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
        "q": _QUERIES,
        "cache": kv_cache(),
        "batch": batches.BATCH,
        "blocks": Array("rows _ _", optional=True),
        "block_size": Option(int),
        "window": Option(int, optional=True),
        **_OPTIONS,
    },
    _check_paged,
    [
        Backend("sm90", "hopper", _AloneOrTogether, sm90.declines),
        Backend("portable", "gpu", PortablePaged, portable.declines),
        reference(_paged_by_reference),
    ],
    lambda call, sizes: batches.check_sizes(call.batch, call.cache.k.shape[1], sizes),
)
