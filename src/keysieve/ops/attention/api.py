"""`sparse_attention`, `block_attention` and `paged_attention`."""

from typing import Any, Literal

from torch import Tensor, is_grad_enabled

from keysieve.batch.host import Batch
from keysieve.batch.packed import paged
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.kernels.common.sources import dims
from keysieve.ops.attention.paged import PAGED_KV, PAGED_LATENT
from keysieve.ops.attention.shared import AXES
from keysieve.ops.attention.sparse import SPARSE_KV, SPARSE_LATENT
from keysieve.ops.autograd.refusal import wanted
from keysieve.ops.merge.states import DifferentiableState, is_whole, new_state
from keysieve.results import AttentionState
from keysieve.runtime import checks
from keysieve.runtime.explain import explainable


@explainable
def sparse_attention(
    q: Tensor,
    cache: LatentCache | KVCache,
    slots: Tensor,
    *,
    scale: float,
    q_rope: Tensor | None = None,
    sinks: Tensor | None = None,
    extra: tuple[LatentCache | KVCache, Tensor] | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: AttentionState | None = None,
) -> AttentionState:
    """Attends each row to the keys at its slots. A row with no keys gives zeros, and -inf or its sink as `lse`.

    Args:
        q: [rows, heads, dim], in the cache's dtype; bf16 for FP8 latents, and bf16 or fp16 for e4m3 keys.
        cache: the keys and values.
        slots: [rows, k], shared by all heads. -1 and any slot outside the cache are ignored; a repeat counts twice.
        scale: multiplies `q . key`.
        q_rope: [rows, heads, 64], the last dims of a latent's queries, if they lie apart. `q` then has the others.
        sinks: [heads], an unscaled logit that joins the softmax's denominator.
        extra: a second cache of the same kind and dims, and its slots, in the same softmax.
        num_splits: the most CTAs to share a row's keys among. By default, enough to fill the GPU.
        batch_invariant: give a row the same bits whatever the other rows are.
        out: buffers to write, of which one may be left out. `out.out` is fp32, bf16 or fp16; by default, as `q` is.
            With them there are no gradients.
    """
    checks.instance("cache", cache, LatentCache, KVCache)
    kind, attention = (KVCache, SPARSE_KV) if isinstance(cache, KVCache) else (LatentCache, SPARSE_LATENT)
    extra_cache = extra_slots = None
    if extra is not None:
        if not isinstance(extra, (tuple, list)) or len(extra) != 2:
            raise TypeError(f"extra is a {type(extra).__name__}; it takes a pair (cache, slots)")
        extra_cache, extra_slots = extra
        checks.instance("extra's cache", extra_cache, kind)
    arguments = q, q_rope, cache, slots, extra_cache, extra_slots, scale, sinks, num_splits, batch_invariant
    return _run("sparse_attention", attention, arguments, extra_cache, sinks, out)


@explainable
def block_attention(
    q: Tensor,
    cache: LatentCache | KVCache,
    batch: Batch,
    blocks: Tensor,
    *,
    scale: float,
    block_size: int = 128,
    tail: Literal["unfinished", "own"] | None = None,
    q_rope: Tensor | None = None,
    sinks: Tensor | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: AttentionState | None = None,
) -> AttentionState:
    """Attends each row to the keys that it sees within its selected blocks.

    Args:
        blocks: [rows, kv_heads, k], or [rows, k] for all KV heads, in any order. -1 and any block that the row does
            not see are ignored; a repeat counts twice.
        block_size: the keys in a block. It need not match the page size.
        tail: one more block. "unfinished" is the keys after the row's last whole block, if there are any. "own" is
            the block of its last key, whole or not.

    The other arguments are those of `paged_attention`.
    """
    attention, batch = _paged_on(cache), paged(batch, q, cache)
    if checks.is_tensor("blocks", blocks).dim() == 2:
        blocks = blocks[:, None].expand(-1, dims(cache)[0], -1)
    arguments = q, q_rope, cache, batch, blocks, block_size, tail, None, scale, sinks, num_splits, batch_invariant
    return _run("block_attention", attention, arguments, None, sinks, out)


@explainable
def paged_attention(
    q: Tensor,
    cache: LatentCache | KVCache,
    batch: Batch,
    *,
    scale: float,
    window: int | None = None,
    q_rope: Tensor | None = None,
    sinks: Tensor | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: AttentionState | None = None,
) -> AttentionState:
    """Attends each row to the keys that it sees. A row with no keys gives zeros, and -inf or its sink as `lse`.

    Args:
        q: as for `sparse_attention`. Consecutive heads share a KV head.
        batch: which of the cache's keys each row sees.
        window: attend to only this many of the latest keys, the row's own included.

    The other arguments are those of `sparse_attention`.
    """
    attention, batch = _paged_on(cache), paged(batch, q, cache)
    arguments = q, q_rope, cache, batch, None, 1, None, window, scale, sinks, num_splits, batch_invariant
    return _run("paged_attention", attention, arguments, None, sinks, out)


def _paged_on(cache: LatentCache | KVCache) -> DifferentiableState:
    checks.instance("cache", cache, LatentCache, KVCache)
    return PAGED_KV if isinstance(cache, KVCache) else PAGED_LATENT


def _run(
    function: str,
    attention: DifferentiableState,
    arguments: tuple[Any, ...],
    extra: Any,
    sinks: Any,
    out: AttentionState | None,
) -> AttentionState:
    """`arguments` start with `q`, `q_rope` and the cache."""
    if is_grad_enabled() and wanted(*arguments[:3], extra, sinks):
        checks.shape_of("q", arguments[0], AXES)
        return attention.run(function, arguments, out)
    if not is_whole(out):
        rows, heads, _ = checks.shape_of("q", arguments[0], AXES)
        out = new_state(arguments[0], rows, heads, arguments[2].value_dim, out)
    attention.operation.run(*arguments, out)
    return out
