"""The definitions of sparse, block and paged attention, in fp64 and a row at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from keysieve.batch.reference import keys_at_once, slots_of
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.formats.slots import in_cache
from keysieve.kernels.common.sources import TAILS
from keysieve.ops.merge.reference import merge_states, weigh
from keysieve.results import AttentionState
from keysieve.runtime.sizes import ceil_div

Source = tuple[LatentCache | KVCache, Tensor]  # a cache, and slots in it


def _keys_and_values(cache: LatentCache | KVCache, slots: Tensor) -> tuple[Tensor, Tensor]:
    """[n, kv_heads, dim] each, for those of `slots` that lie in the cache."""
    if isinstance(cache, KVCache):
        return cache.read(slots[in_cache(cache.k, slots)])
    keys = cache.read(slots[in_cache(cache.buffer, slots)])[:, None]
    return keys, keys[..., : cache.value_dim]


def logits_and_values(q: Tensor, sources: Sequence[Source], scale: float) -> tuple[Tensor, Tensor]:
    """One row's, as [heads, n] and [n, kv_heads, dim]."""
    parts = [_keys_and_values(cache, slots) for cache, slots in sources]
    keys, values = (torch.cat(part).double() for part in zip(*parts, strict=True))
    logits = scale * torch.einsum("ghd,ngd->ghn", q.double().unflatten(0, (keys.shape[1], -1)), keys).flatten(0, 1)
    # A logit beyond fp32 spoils its head, as in the kernels. An lse of +inf would read as an empty part.
    return logits.masked_fill(logits.float() == math.inf, math.nan), values


def attend(q: Tensor, sources: Sequence[Source], scale: float, sinks: Tensor | None = None) -> AttentionState:
    """One row: `q` [heads, dim] against the keys at each source's slots [k], in one softmax."""
    logits, values = logits_and_values(q, sources, scale)
    weights, lse = weigh(logits, sinks)
    grouped = weights.unflatten(0, (values.shape[1], len(q) // values.shape[1]))
    return AttentionState(torch.einsum("ghn,ngd->ghd", grouped, values).flatten(0, 1), lse)


def sparse_attention(q: Tensor, sources: Sequence[Source], scale: float, sinks: Tensor | None = None) -> AttentionState:
    """`attend` for each of at least one row; the slots are [rows, k]."""
    states = [attend(q[row], [(cache, slots[row]) for cache, slots in sources], scale, sinks) for row in range(len(q))]
    return AttentionState(torch.stack([state.out for state in states]), torch.stack([state.lse for state in states]))


def _attend_positions(
    q: Tensor, cache: LatentCache | KVCache, pages: Tensor, positions: Tensor, scale: float, sinks: Tensor | None
) -> AttentionState:
    runs = slots_of(pages, cache.page_size, positions).split(keys_at_once(q))
    outs, lses = zip(*(attend(q, [(cache, slots)], scale) for slots in runs), strict=True)
    return merge_states(torch.stack(outs), torch.stack(lses), sinks)


def attend_window(
    q: Tensor,
    cache: LatentCache | KVCache,
    pages: Tensor,
    seen: int,
    window: int,
    scale: float,
    sinks: Tensor | None = None,
) -> AttentionState:
    """One row against the last `window` of its `seen` keys, given its row of the page table."""
    return _attend_positions(q, cache, pages, torch.arange(max(seen - window, 0), seen, device=q.device), scale, sinks)


def attend_blocks(
    q: Tensor,
    cache: LatentCache | KVCache,
    pages: Tensor,
    seen: int,
    blocks: Tensor,
    block_size: int,
    scale: float,
    sinks: Tensor | None = None,
    tail: str | None = None,
) -> AttentionState:
    """One row against those of its `seen` keys that lie in each KV head's `blocks` [kv_heads, k], or in its `tail`."""
    states, group, blocks = [], len(q) // len(blocks), blocks.long()
    if tail is not None:
        blocks = torch.nn.functional.pad(blocks, (1, 0), value=(seen - TAILS.index(tail)) // block_size)
    for head, chosen in enumerate(blocks):
        starts = chosen[(chosen >= 0) & (chosen < ceil_div(seen, block_size))] * block_size
        positions = (starts[:, None] + torch.arange(min(block_size, seen), device=q.device)).flatten()
        one, heads = slice(head, head + 1), slice(head * group, (head + 1) * group)
        own = cache
        if isinstance(cache, KVCache):
            own = KVCache(cache.k[:, :, one], cache.v[:, :, one], cache.k_scale, cache.v_scale)
        own_sinks = None if sinks is None else sinks[heads]
        states.append(_attend_positions(q[heads], own, pages, positions[positions < seen], scale, own_sinks))
    return AttentionState(torch.cat([state.out for state in states]), torch.cat([state.lse for state in states]))
