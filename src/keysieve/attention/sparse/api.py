"""`sparse_attention`: checks, allocation and the choice between the kernels and the reference."""

import torch
from torch import Tensor

from keysieve import checks, reference
from keysieve.attention.hopper.launch import entries_of, launch_hopper
from keysieve.attention.hopper.plan import KEYS, plan_hopper
from keysieve.attention.merge import prepare_state
from keysieve.attention.operands import check_options, check_queries, kv_heads_of
from keysieve.attention.sparse.launch import Source, launch_attention
from keysieve.attention.sparse.plan import plan_attention
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.results import AttentionState
from keysieve.runtime import device as devices
from keysieve.runtime.ops import operator
from keysieve.runtime.sizes import ceil_div


def sparse_attention(
    q: Tensor,
    cache: LatentCache | KVCache,
    slots: Tensor,
    *,
    scale: float,
    sinks: Tensor | None = None,
    extra: tuple[LatentCache | KVCache, Tensor] | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: AttentionState | None = None,
) -> AttentionState:
    """Attends each row to the keys at its slots. A row with no keys gives zeros, and -inf or its sink as `lse`.

    Args:
        q: [rows, heads, dim], in the cache's dtype; bf16 for packed latents, and bf16 or fp16 for e4m3 keys.
        cache: the keys and values.
        slots: [rows, k], shared by all heads. -1 and any slot outside the cache are ignored; a repeat counts twice.
        scale: multiplies `q . key`.
        sinks: [heads], an unscaled logit that joins the softmax's denominator.
        extra: a second cache of the same kind and dims, and its slots, in the same softmax.
        num_splits: the most thread blocks to share a row's keys among. By default, enough to fill the GPU.
        batch_invariant: give a row the same bits whatever the other rows are.
        out: buffers to write; `out.out` may be fp32, bf16 or fp16. By default the output has the dtype of `q`.
    """
    _check_source("", q, cache, slots)
    rows, heads, _ = q.shape
    sources = [(cache, slots)]
    if extra is not None:
        if not isinstance(extra, (tuple, list)) or len(extra) != 2:
            raise TypeError(f"extra is a {type(extra).__name__}; it takes a pair (cache, slots)")
        checks.instance("extra's cache", extra[0], KVCache if isinstance(cache, KVCache) else LatentCache)
        got, takes = [(kv_heads_of(one), one.dim, one.value_dim) for one in (extra[0], cache)]
        if got != takes:
            raise ValueError(f"extra's cache has (KV heads, key dim, value dim) {got}; it takes the cache's {takes}")
        _check_source("extra's ", q, *extra)
        sources.append(extra)
    check_options(q, scale, sinks, num_splits)
    out = prepare_state(out, (rows, heads, cache.value_dim), q.dtype, q.device)

    buffers, scales = [], []
    for one, _ in sources:
        buffers += [one.k, one.v] if isinstance(one, KVCache) else [one.buffer]
        scales += [one.k_scale, one.v_scale] if isinstance(one, KVCache) else [1.0]
    lists = [chosen for _, chosen in sources]
    _sparse_attention(q, buffers, scales, lists, float(scale), sinks, num_splits, batch_invariant, out.out, out.lse)
    return out


def _check_source(whose: str, q: Tensor, cache: LatentCache | KVCache, slots: Tensor) -> None:
    checks.instance(f"{whose}cache", cache, LatentCache, KVCache)
    check_queries(q, cache, whose or "the ")
    checks.tensor(f"{whose}slots", slots, (q.shape[0], "k"), checks.INTEGERS, q.device)


@operator(writes=("out", "lse"))
def _sparse_attention(
    q: Tensor,
    buffers: list[Tensor],
    scales: list[float],
    slots: list[Tensor],
    scale: float,
    sinks: Tensor | None,
    num_splits: int | None,
    batch_invariant: bool,
    out: Tensor,
    lse: Tensor,
) -> None:
    """`buffers` and `scales` hold one entry for each latent cache, or two for each KV cache."""
    inputs = {"q": q, "sinks": sinks, **dict(zip(("slots", "extra's slots"), slots, strict=False))}
    inputs |= {f"cache buffer {index}": buffer for index, buffer in enumerate(buffers)}
    checks.separate({"out.out": out, "out.lse": lse}, inputs)
    if not out.numel():
        return
    caches: list[LatentCache | KVCache]
    if len(buffers) == len(slots):
        caches = [LatentCache(buffer) for buffer in buffers]
    else:
        caches = [KVCache(buffers[i], buffers[i + 1], scales[i], scales[i + 1]) for i in range(0, len(buffers), 2)]

    def sources(part: int | slice) -> list[Source]:
        return [(cache, chosen[part]) for cache, chosen in zip(caches, slots, strict=True)]

    rows, heads, value_dim = out.shape
    gpu = devices.gpu_of(q.device)
    if gpu is None:
        for row in range(rows):
            out[row], lse[row] = reference.attend(q[row], sources(row), scale, sinks)
        return
    widths = tuple(chosen.shape[1] for chosen in slots)
    if entries := entries_of(gpu, *caches):
        keys = sum(ceil_div(width, KEYS) * KEYS for width in widths)
        tuned = plan_hopper(gpu, entries, rows, heads, kv_heads_of(caches[0]), keys, num_splits, batch_invariant)
        launch_hopper(tuned, q, list(zip(caches, slots, strict=True)), scale, sinks, AttentionState(out, lse))
        return
    packed = any(buffer.dtype == torch.uint8 for buffer in buffers)
    plan = plan_attention(
        gpu, rows, heads, kv_heads_of(caches[0]), value_dim, packed, widths, num_splits, batch_invariant
    )
    for first in range(0, rows, plan.rows_per_pass):
        part = slice(first, first + plan.rows_per_pass)
        launch_attention(gpu, plan, q[part], sources(part), scale, sinks, AttentionState(out[part], lse[part]))
