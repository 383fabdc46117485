"""Attention's caches, and which of their keys a row reads, in the one form that the back ends take."""

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor

from keysieve import formats
from keysieve.caches.base import ROPE_DIM
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import VALUE_DIM, LatentCache
from keysieve.runtime.backends import Call
from keysieve.runtime.checks import MAX_KEYS
from keysieve.runtime.symbols import Operand

Cache = LatentCache | KVCache
TAILS = ("unfinished", "own")  # a row's tail is the block of position `seen - TAILS.index(tail)`


def dims(cache: Cache) -> tuple[int, int, int]:
    """KV heads, key dim and value dim."""
    return cache.kv_heads if isinstance(cache, KVCache) else 1, cache.dim, cache.value_dim


def keys_by_head(cache: Cache) -> Tensor:
    """Of a plain cache, as [pages, page_size, kv_heads, dim]."""
    return cache.k if isinstance(cache, KVCache) else cache.buffer[:, :, None]


class FlashMla(NamedTuple):
    """What its adapters add to a call. `lse` then leaves the sink out, and is +inf for no keys.

    Attributes:
        lengths: [rows], how many of a list's entries count.
        max_logits: fp32 [rows, heads], to write. It takes a 16-bit cache, and leaves `num_splits` to the plan.
    """

    lengths: Tensor | None = None
    extra_lengths: Tensor | None = None
    max_logits: Tensor | None = None


class Source(NamedTuple):
    """A latent has no `values`, since those are its key's first dims. `listed` holds slots or blocks."""

    format: formats.Format
    keys: Operand
    values: Operand | None
    listed: Operand | None
    key_scale: float
    value_scale: float = 1.0
    lengths: Operand | None = None

    @property
    def page_size(self) -> int:
        return int(self.keys.shape[1])

    @property
    def kv_heads(self) -> int:
        return 1 if self.values is None else int(self.keys.shape[2])

    @property
    def dim(self) -> int:
        return self.format.dim(self.keys)

    @property
    def value_dim(self) -> int:
        return VALUE_DIM if self.values is None else self.format.dim(self.values)

    @property
    def is_plain_fp8_latent(self) -> bool:
        return self.values is None and self.format.takes_scale

    @property
    def k(self) -> int:
        return 0 if self.listed is None else int(self.listed.shape[-1])


def _source(cache: Any, listed: Operand | None) -> Source:
    format = formats.named(cache.format)
    if hasattr(cache, "buffer"):
        return Source(format, cache.buffer, None, listed, cache.scale)
    return Source(format, cache.k, cache.v, listed, cache.k_scale, cache.v_scale)


def sources_of(call: Call) -> list[Source]:
    """One, or for `sparse_attention` with `extra`, two."""
    if hasattr(call, "batch"):
        return [_source(call.cache, call.blocks)]
    more: Any = call.flash_mla if is_flash_mla(call) else FlashMla()
    lists = ((call.cache, call.slots, more.lengths), (call.extra_cache, call.extra_slots, more.extra_lengths))
    return [_source(cache, slots)._replace(lengths=lengths) for cache, slots, lengths in lists if cache is not None]


def is_flash_mla(call: Call) -> bool:
    return hasattr(call, "flash_mla")


def max_logits_of(call: Call) -> Operand | None:
    """A kernel that writes them must leave one part."""
    wanted: Operand | None = call.flash_mla.max_logits if is_flash_mla(call) else None
    return wanted


def rope_of(q: Operand, q_rope: Operand | None) -> Operand:
    """The last dims of a latent's queries."""
    return q_rope or dataclasses.replace(q, address=q.address + (q.shape[2] - ROPE_DIM) * q.byte_strides[2])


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
