"""FlashMLA's sparse attention. Its `lse` leaves the sink out, and is +inf for a row with no keys."""

import math
from typing import Any

import torch
from torch import Tensor

from keysieve import AttentionState, LatentCache
from keysieve.caches.latent import VALUE_DIM
from keysieve.compat._shared import drop_in, only
from keysieve.errors import UnsupportedValue
from keysieve.kernels.common.sources import FlashMla
from keysieve.ops.attention.sparse import FLASH_MLA
from keysieve.runtime import checks
from keysieve.runtime.overlap import check_outputs
from keysieve.runtime.shortcut import shortcut

__all__ = ["flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]
_FORMATS = {None: None, "V32": "fp8_v32", "V32_NO_ROPE": "fp8_nope"}
_EITHER_KERNEL: dict[str, tuple[object, ...]] = {"use_legacy": (False, True)}


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[None, None]:
    """Nothing needs planning."""
    return None, None


def _lengths(name: str, lengths: Tensor | None, indices: Tensor) -> Tensor | None:
    """For each row of `indices` [B, n, k], from `lengths` [B]."""
    requests, each, _ = indices.shape
    checks.optional_tensor(name, lengths, (requests,), checks.INTEGERS, indices.device)
    return lengths if lengths is None or each == 1 else lengths[:, None].expand(requests, each).flatten()


def _state(q: Tensor, out: Tensor | None) -> AttentionState:
    values = q.new_empty(*q.shape[:2], VALUE_DIM) if out is None else out
    return AttentionState(values, q.new_empty(q.shape[:2], dtype=torch.float32))


def _packed(name: str, buffer: Tensor, q: Tensor, format: str | None) -> LatentCache:
    checks.tensor(name, buffer, ("pages", "page_size", 1, "bytes"), (torch.uint8, torch.int8, checks.FP8), q.device)
    try:
        return LatentCache(buffer.view(torch.uint8), format)
    except ValueError as error:
        raise type(error)(
            str(error).replace("buffer", name, 1).replace("format='fp8_nope'", "kv_format='V32_NO_ROPE'")
        ) from None


@drop_in(
    {"scale": "softmax_scale", "batch_invariant": "enable_batch_invariant", "extra's cache": "extra_k_cache"},
    unread=_EITHER_KERNEL | {"descale_q": (None,), "descale_k": (None,), "heads_per_group": (0,)},
)
@shortcut("block_table", "cache_seqlens", "tile_scheduler_metadata", "num_splits")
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
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    kv_format: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Sparse decode for `q` [B, n, heads, dim], with any head count. Returns the output and `lse` [B, heads, n]."""
    if indices is None:
        raise UnsupportedValue("indices is None, which asks for dense attention; keysieve serves only the sparse form")
    only("head_dim_v", head_dim_v, VALUE_DIM)
    only("kv_format", kv_format, *_FORMATS)
    only("causal", causal, False)
    only("is_fp8_kvcache", is_fp8_kvcache, True, None)
    checks.tensor("q", q, ("B", "n", "heads", "dim"), (torch.bfloat16,))
    requests, each, heads, _ = q.shape
    checks.tensor("indices", indices, (requests, each, "k"), checks.INTEGERS, q.device)
    checks.optional_tensor("out", out, (requests, each, heads, VALUE_DIM), (q.dtype,), q.device)
    cache, extra_cache, extra_slots, extra_lengths = (
        _packed("k_cache", k_cache, q, _FORMATS[kv_format]),
        None,
        None,
        None,
    )
    lengths = _lengths("topk_length", topk_length, indices)
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError("only one of extra_k_cache and extra_indices_in_kvcache is given; it takes both or neither")
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        more = extra_indices_in_kvcache
        checks.tensor("extra_indices_in_kvcache", more, (requests, each, "k"), checks.INTEGERS, q.device)
        extra_cache, extra_slots = _packed("extra_k_cache", extra_k_cache, q, _FORMATS[kv_format]), more.flatten(0, 1)
        extra_lengths = _lengths("extra_topk_length", extra_topk_length, more)
    checks.optional_tensor("attn_sink", attn_sink, (heads,), checks.FLOATS, q.device)
    if out is not None:
        if not out.is_contiguous():
            raise UnsupportedValue(f"out has strides {out.stride()}; it takes a contiguous tensor")
        inputs = {"q": q, "k_cache": k_cache, "indices": indices, "attn_sink": attn_sink, "topk_length": topk_length}
        extras = {"extra_k_cache": extra_k_cache, "extra_indices_in_kvcache": extra_indices_in_kvcache}
        check_outputs({"out": out}, {**inputs, **extras, "extra_topk_length": extra_topk_length})
    rows, scale = q.flatten(0, 1), cache.dim**-0.5 if softmax_scale is None else softmax_scale
    values, lse = state = _state(rows, None if out is None else out.flatten(0, 1))
    sources, options = (
        (cache, indices.flatten(0, 1), extra_cache, extra_slots),
        (scale, attn_sink, None, enable_batch_invariant),
    )
    FLASH_MLA.run(rows, None, *sources, *options, state, FlashMla(lengths, extra_lengths))
    return values.view(requests, each, heads, VALUE_DIM) if out is None else out, lse.view(requests, each, heads).mT


@drop_in({"buffer": "kv", "scale": "sm_scale"}, unread=_EITHER_KERNEL)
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
    return_log2_lse: bool | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Sparse prefill over bf16 `kv` [keys, 1, dim]. Returns the output, each head's largest logit, and `lse`.

    `return_max_logits=False` gives None for the largest logits, and lets a few rows be split more finely.
    `return_log2_lse` puts both figures in base 2 if True, and gives None for both if False.
    """
    if return_log2_lse is None:
        return _prefill(q, kv, indices, sm_scale, d_v, attn_sink, topk_length, out, return_max_logits)
    checks.flag("return_log2_lse", return_log2_lse)
    wanted = return_max_logits and return_log2_lse
    out, largest, lse = _prefill(q, kv, indices, sm_scale, d_v, attn_sink, topk_length, out, wanted)
    if not return_log2_lse:
        return out, None, None
    return out, None if largest is None else largest.div_(math.log(2)), lse.div_(math.log(2))


@shortcut()
def _prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int,
    attn_sink: Tensor | None,
    topk_length: Tensor | None,
    out: Tensor | None,
    return_max_logits: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    only("d_v", d_v, VALUE_DIM)
    checks.tensor("q", q, ("rows", "heads", "dim"), (torch.bfloat16,))
    checks.tensor("kv", kv, ("keys", 1, "dim"), (torch.bfloat16,), q.device)
    checks.tensor("indices", indices, (len(q), 1, "k"), checks.INTEGERS, q.device)
    cache, lengths = LatentCache(kv), _lengths("topk_length", topk_length, indices)
    checks.flag("return_max_logits", return_max_logits)
    checks.optional_tensor("attn_sink", attn_sink, (q.shape[1],), checks.FLOATS, q.device)
    if out is not None:
        checks.tensor("out", out, (*q.shape[:2], VALUE_DIM), (q.dtype,), q.device)
        inputs = {"q": q, "kv": kv, "indices": indices, "attn_sink": attn_sink, "topk_length": topk_length}
        check_outputs({"out": out}, inputs)
    state = _state(q, out)
    more = FlashMla(lengths, None, torch.empty_like(state.lse) if return_max_logits else None)
    FLASH_MLA.run(q, None, cache, indices[:, 0], None, None, sm_scale, attn_sink, None, False, state, more)
    return state.out, more.max_logits, state.lse
