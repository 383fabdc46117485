"""The attention of DeepSeek-V3.2, GLM-5 and GLM-5.3-Flash, entered before the engine pads the heads."""

from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat._shared import only
from keysieve.kernels.common.sources import FlashMla
from keysieve.ops.attention.sparse import FLASH_MLA
from keysieve.ops.merge.states import new_state

_FORMATS = {"V32": "fp8_v32", "V32_NO_ROPE": "fp8_nope"}


def _attend(backend: Any, q: Tensor, cache: ks.LatentCache, slots: Tensor, scale: float, **more: Any) -> Tensor:
    """The engine's lists end in -1, so their lengths are not needed. It asks for one split to be deterministic."""
    only("the queries' dtype", q.dtype, torch.bfloat16)
    options = {"scale": scale, "batch_invariant": backend.num_splits == 1}
    return ks.sparse_attention(q, cache, slots, **options, **more).out


def _attend_to_pools(
    backend: Any, q: Tensor, cache: ks.LatentCache, slots: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    """The engine takes a list's first `lengths` entries, and reads slot 0 for a negative one."""
    only("the queries' dtype", q.dtype, torch.bfloat16)
    state = new_state(q, len(q), q.shape[1], cache.value_dim)
    options = scale, None, None, backend.num_splits == 1
    FLASH_MLA.run(q, None, cache, slots.clamp(min=0), None, None, *options, state, FlashMla(lengths[: len(q)]))
    return state.out


def _bf16(keys: Tensor, v_head_dim: int) -> ks.LatentCache:
    only("v_head_dim", v_head_dim, 512)
    only("the cache's dtype", keys.dtype, torch.bfloat16)
    return ks.LatentCache(keys)


def forward_fa3(
    self: Any,
    q_rope: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    q_nope: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    sm_scale: float,
    logit_cap: float,
    page_size: int,
) -> Tensor:
    """Each row is a sequence of one query, whose pages are its selected keys."""
    only("max_seqlen_q", max_seqlen_q, 1)
    only("page_size", page_size, 1)
    only("logit_cap", logit_cap, 0, None)
    cache = _bf16(kv_cache, v_head_dim)
    if self.dsa_index_kpool > 1:
        only("the keys' dims, with pools", cache.dim, v_head_dim)
        return _attend_to_pools(self, q_nope, cache, page_table, cache_seqlens, sm_scale)
    return _attend(self, q_nope, cache, page_table, sm_scale, q_rope=q_rope)


def forward_flashmla_sparse(
    self: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    page_table_1: Tensor,
    sm_scale: float,
    topk_length: Tensor | None = None,
    attn_sink: Tensor | None = None,
    allow_small_heads: bool = False,
) -> Tensor:
    return _attend(self, q_all, _bf16(kv_cache, v_head_dim), page_table_1, sm_scale, sinks=attn_sink)


def forward_flashmla_kv(
    self: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    sm_scale: float,
    layer: Any,
    metadata: Any,
    page_table_1: Tensor,
    forward_batch: Any,
    dcp_partial: bool = False,
) -> Tensor:
    """The queries may come with padding heads, and with padding rows that the metadata does not cover."""
    only("dcp_partial", dcp_partial, False)
    only("v_head_dim", v_head_dim, 512)
    only("flashmla_kv_format", self.flashmla_kv_format, *_FORMATS)
    only("dsa_kv_cache_store_fp8", self.dsa_kv_cache_store_fp8, True)
    q = q_all if q_all.dim() == 3 else q_all.view(-1, layer.tp_q_head_num, layer.head_dim)
    live = min(len(q), len(metadata.dsa_cache_seqlens_int32))
    pages = kv_cache.view(-1, self.physical_page_size, 1, self.kv_cache_dim).view(torch.uint8)
    cache = ks.LatentCache(pages, _FORMATS[self.flashmla_kv_format])
    out = _attend(self, q[:live, : layer.tp_q_head_num], cache, page_table_1[:live], sm_scale)[:, None]
    return out if live == len(q) else torch.cat([out, out.new_zeros(len(q) - live, *out.shape[1:])])
