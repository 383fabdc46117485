"""FlashMLA's sparse attention. Its `lse` leaves the sink out, and is +inf for a row with no keys."""

import math
from typing import Any

import torch
from torch import Tensor

from keysieve import AttentionState, LatentCache, merge_states, sparse_attention
from keysieve.caches.latent import VALUE_DIM
from keysieve.compat._shared import drop_in, only
from keysieve.errors import UnsupportedValue
from keysieve.runtime import checks
from keysieve.runtime.overlap import check_outputs

__all__ = ["flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_SHARP = 2.0**24  # at this multiple of the scale, the lse over it is the largest logit to within 1e-6


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[None, None]:
    """Nothing needs planning."""
    return None, None


def _slots(name: str, indices: Tensor, lengths: Tensor | None) -> Tensor:
    """[rows, k] from [B, n, k], of which the first `lengths` [B] count."""
    if lengths is not None:
        checks.tensor(name, lengths, (len(indices),), checks.INTEGERS, indices.device)
        indices = torch.where(
            torch.arange(indices.shape[2], device=indices.device) < lengths[:, None, None], indices, -1
        )
    return indices.flatten(0, 1)


def _attend(
    q: Tensor,
    sources: list[tuple[LatentCache, Tensor]],
    scale: float,
    sinks: Tensor | None,
    out: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The sinks join in a merge of one part, so that the part's own lse is free of them."""
    shape = (*q.shape[:2], VALUE_DIM)
    whole = AttentionState(q.new_empty(shape) if out is None else out, q.new_empty(shape[:2], dtype=torch.float32))
    part = whole if sinks is None else AttentionState(whole.lse.new_empty(shape), torch.empty_like(whole.lse))
    extra = sources[1] if len(sources) > 1 else None
    sparse_attention(q, *sources[0], scale=scale, extra=extra, out=part, **options)
    if sinks is not None:
        merge_states(part.out[None], part.lse[None], sinks=sinks, out=whole)
    return whole.out, part.lse.nan_to_num_(math.nan, math.inf, math.inf)


def _packed(name: str, buffer: Tensor, q: Tensor) -> LatentCache:
    checks.tensor(name, buffer, ("pages", "page_size", 1, "bytes"), (torch.uint8, torch.int8, checks.FP8), q.device)
    try:
        return LatentCache(buffer.view(torch.uint8))
    except ValueError as error:
        raise type(error)(str(error).replace("buffer", name, 1)) from None


@drop_in({"scale": "softmax_scale", "batch_invariant": "enable_batch_invariant", "extra's cache": "extra_k_cache"})
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Sparse decode for `q` [B, n, heads, dim], with any head count. Returns the output and `lse` [B, heads, n]."""
    if indices is None:
        raise UnsupportedValue("indices is None, which asks for dense attention; keysieve serves only the sparse form")
    only("head_dim_v", head_dim_v, VALUE_DIM)
    only("causal", causal, False)
    only("is_fp8_kvcache", is_fp8_kvcache, True)
    checks.tensor("q", q, ("B", "n", "heads", "dim"), (torch.bfloat16,))
    requests, each, heads, _ = q.shape
    checks.tensor("indices", indices, (requests, each, "k"), checks.INTEGERS, q.device)
    checks.optional_tensor("out", out, (requests, each, heads, VALUE_DIM), (q.dtype,), q.device)
    sources = [(_packed("k_cache", k_cache, q), _slots("topk_length", indices, topk_length))]
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError("only one of extra_k_cache and extra_indices_in_kvcache is given; it takes both or neither")
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        more = extra_indices_in_kvcache
        checks.tensor("extra_indices_in_kvcache", more, (requests, each, "k"), checks.INTEGERS, q.device)
        cache = _packed("extra_k_cache", extra_k_cache, q)
        sources.append((cache, _slots("extra_topk_length", more, extra_topk_length)))
    checks.optional_tensor("attn_sink", attn_sink, (heads,), checks.FLOATS, q.device)
    if out is not None:
        if not out.is_contiguous():
            raise UnsupportedValue(f"out has strides {out.stride()}; it takes a contiguous tensor")
        inputs = {"q": q, "k_cache": k_cache, "indices": indices, "attn_sink": attn_sink, "topk_length": topk_length}
        extras = {"extra_k_cache": extra_k_cache, "extra_indices_in_kvcache": extra_indices_in_kvcache}
        check_outputs({"out": out}, {**inputs, **extras, "extra_topk_length": extra_topk_length})
    values, lse = _attend(
        q.flatten(0, 1),
        sources,
        sources[0][0].dim ** -0.5 if softmax_scale is None else softmax_scale,
        attn_sink,
        None if out is None else out.flatten(0, 1),
        batch_invariant=enable_batch_invariant,
    )
    return values.view(requests, each, heads, VALUE_DIM), lse.view(requests, each, heads).mT


@drop_in({"buffer": "kv"})
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = VALUE_DIM,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    return_max_logits: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Sparse prefill over bf16 `kv` [keys, 1, dim]. Returns the output, each head's largest logit, and `lse`.

    The largest logits take a second pass. `return_max_logits=False` spares it, and gives None for them.
    """
    only("d_v", d_v, VALUE_DIM)
    checks.tensor("q", q, ("rows", "heads", "dim"), (torch.bfloat16,))
    checks.tensor("kv", kv, ("keys", 1, "dim"), (torch.bfloat16,), q.device)
    checks.tensor("indices", indices, (len(q), 1, "k"), checks.INTEGERS, q.device)
    source = (LatentCache(kv), _slots("topk_length", indices, topk_length))
    checks.flag("return_max_logits", return_max_logits)
    checks.number("sm_scale", sm_scale, most=checks.FP32.max / _SHARP)
    checks.optional_tensor("attn_sink", attn_sink, (q.shape[1],), checks.FLOATS, q.device)
    if out is not None:
        checks.tensor("out", out, (*q.shape[:2], VALUE_DIM), (q.dtype,), q.device)
        inputs = {"q": q, "kv": kv, "indices": indices, "attn_sink": attn_sink, "topk_length": topk_length}
        check_outputs({"out": out}, inputs)
    values, lse = _attend(q, [source], sm_scale, attn_sink, out)
    return (
        values,
        sparse_attention(q, *source, scale=_SHARP * sm_scale).lse / _SHARP if return_max_logits else None,
        lse,
    )
