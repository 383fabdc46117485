"""MiniMax-M3's attention in prefill. In decode, gathering the page table would cost more than our kernels gain."""

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat._shared import only


def prefill_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    sink: Tensor | None,
    req_to_token: Tensor,
    slot_ids: Tensor,
    topk_idx: Tensor,
    block_size_q: int,
    block_size_k: int,
    cu_seqlens: Tensor,
    seq_lens: Tensor,
    prefix_lens: Tensor,
    max_seqlen_q: int,
    sm_scale: float | None = None,
    cu_seqblocks_q: Tensor | None = None,
    max_seqblock_q: int | None = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    loc_mapping: Tensor | None = None,
) -> Tensor:
    """The call does not name the page size, so a page is a token."""
    only("sink", sink, None)
    only("block_size_q", block_size_q, 1)
    only("loc_mapping", loc_mapping, None)
    only("the dtypes of q and the cache", (q.dtype, k_cache.dtype), (torch.bfloat16,) * 2, (torch.float16,) * 2)
    for name, scale in (("q_scale", q_scale), ("k_scale", k_scale), ("v_scale", v_scale)):
        only(name, scale, None, 1.0)
    table = req_to_token[slot_ids % len(req_to_token)]
    batch = ks.Batch(table, prefix_lens + cu_seqlens.diff(), cu_seqlens, max_queries=max_seqlen_q)
    cache, scale = ks.KVCache(k_cache[:, None], v_cache[:, None]), q.shape[2] ** -0.5 if sm_scale is None else sm_scale
    return ks.block_attention(q, cache, batch, topk_idx.transpose(0, 1), scale=scale, block_size=block_size_k).out
