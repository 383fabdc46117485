"""The token indexer of DeepSeek-V3.2 and GLM-5: its scoring in decode, and its whole selection in prefill."""

import functools
from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat import deep_gemm
from keysieve.compat._shared import only
from keysieve.integrations.engines import ties
from keysieve.integrations.engines.agreement import Scores
from keysieve.integrations.engines.plugin import EnginesTurn, rehearse
from keysieve.integrations.engines.trial import is_watching, will_return
from keysieve.runtime.sizes import ceil_div

_PAGE_SIZE = 64


def _prefill_kind(q: Tensor, weights: Tensor, cache: ks.IndexCache, k: int) -> None:
    """Start-up captures only decode steps."""
    new = functools.partial(q.new_empty, dtype=torch.int32)
    batch = ks.Batch(new(1, 1), new(1), new(2), visible=new(1))
    ks.select_tokens(q[:1], weights[:1], cache, batch, k, out=ks.Selection(slots=new(1, k)))


def paged_mqa_logits(
    self: Any,
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_metadata: Tensor,
    max_len: int,
    clean_logits: bool = False,
) -> Tensor:
    rehearse(lambda: _prefill_kind(q_fp8.flatten(0, 1), weights, ks.IndexCache(kv_cache_fp8), self.index_topk))
    return deep_gemm.fp8_paged_mqa_logits(
        q_fp8, kv_cache_fp8, weights, context_lens, block_table, None, max_len, clean_logits
    )


def _check_served(indexer: Any, metadata: Any, pool: Any) -> None:
    from sglang.srt.environ import envs

    if not (envs.SGLANG_DSA_FUSE_TOPK.get() and metadata.topk_backend.should_use_topk_v2()):
        raise EnginesTurn("another top-k was asked for")
    only("SGLANG_DSA_INDEXER_BF16_LOGITS", envs.SGLANG_DSA_INDEXER_BF16_LOGITS.get(), False)
    only("force_unfused_topk", metadata.force_unfused_topk, False)
    only("dcp_size", metadata.dcp_size, 1)
    only("prefill_cp_sharded", metadata.attn_metadata.prefill_cp_sharded, False)
    only("fp4_index_k", indexer.fp4_index_k, False)
    only("the index keys' dtype", indexer._INDEX_K_DTYPE, "fp8")
    only("linear_gate", indexer.linear_gate, None)
    only("sampled_prefill_topk", indexer.sampled_prefill_topk, None)
    only("the number of forced tokens", indexer.num_init_tokens + indexer.num_local_tokens, 0)
    only("index_page_size", pool.index_page_size, _PAGE_SIZE)
    only("page_size", metadata.attn_metadata.page_size, _PAGE_SIZE)
    shared = metadata.get_logical_page_table() is metadata.attn_metadata.real_page_table
    only("whether the two caches share a page table", shared, True)


def _scores(given: tuple[Tensor, Tensor, ks.IndexCache, ks.Batch], offsets: Tensor | None) -> Scores:
    if offsets is None:
        return ties.of_slots(*given)
    return ties.renamed(ties.of_tokens(*given), lambda row, positions: positions + offsets[row])


def get_topk_ragged(
    self: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
    topk_result: Tensor | None = None,
    x: Tensor | None = None,
) -> Tensor:
    """Gives slots, or where attention will read gathered keys, their places there. Ranks may share out the rows."""
    from sglang.srt.layers.attention.dsa.dsa_indexer import get_token_to_kv_pool

    pool, step = get_token_to_kv_pool(), metadata.attn_metadata
    _check_served(self, metadata, pool)
    table, k = step.real_page_table, self.index_topk
    if not len(table):
        raise EnginesTurn
    rows = len(metadata.get_token_to_batch_idx())
    split = self._indexer_tp_split(forward_batch=forward_batch, q_offset=rows, shard_q_bounds=step.shard_q_bounds)
    own = slice(0, rows) if split is None else slice(split.row_lo, split.row_hi)
    gathers = split is not None and split.gather

    requests = torch.arange(len(table) + 1, dtype=torch.int32, device=table.device)
    starts = torch.searchsorted(metadata.get_token_to_batch_idx()[own], requests, out_int32=True)
    columns = ceil_div(int(metadata.get_indexer_seq_len_cpu().max()), _PAGE_SIZE)
    batch = ks.Batch(table[:, :columns], starts[1:], starts, visible=metadata.get_seqlens_expanded()[own])
    cache = ks.IndexCache(self._get_index_k_read_buffer(pool, layer_id).unflatten(1, (_PAGE_SIZE, 1, -1)))
    if topk_result is None:
        topk_result = q_fp8.new_full((len(q_fp8), k), -1, dtype=torch.int32)
    chosen = torch.empty_like(topk_result[own]) if gathers else topk_result[own]
    in_gathered_keys = metadata.topk_transform_method.name == "RAGGED"
    out = ks.Selection(positions=chosen) if in_gathered_keys else ks.Selection(slots=chosen)
    given = q_fp8[own], weights[own, :, 0], cache, batch
    if is_watching():
        offsets = step.topk_indices_offset[own] if in_gathered_keys else None
        will_return(lambda result, some: some(result[own]), _scores(given, offsets))
    ks.select_tokens(*given, k, out=out)
    if in_gathered_keys:
        chosen.addcmul_(step.topk_indices_offset[own, None], (chosen >= 0).to(chosen.dtype))
    if gathers:
        split.group.all_gatherv(chosen, sizes=split.rows_per_rank, output=topk_result[:rows])
    return topk_result
