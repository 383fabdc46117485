"""The indexer of Qwen3.8-Flash-Next. The engine's attention stays, as it multiplies by the layer's gate too."""

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat._shared import only
from keysieve.integrations.engines.plugin import rehearse
from keysieve.integrations.engines.vllm import watched
from keysieve.integrations.engines.vllm.tokens import leave_if_chosen, select_every_kind
from keysieve.runtime.sizes import ceil_div


def _select(q: Tensor, pages: Tensor, batch: ks.Batch, pools: Tensor, k: int, topk_backend: str) -> None:
    """Every head has a weight of 1."""
    leave_if_chosen(topk_backend)
    only("the index cache's dtype", pages.dtype, torch.bfloat16, torch.float8_e4m3fn)
    only("the width of block_indices", pools.shape[1], k)
    cache, weights = ks.IndexCache(pages[:, :, 0]), q.new_ones(q.shape[:2], dtype=torch.float32)
    rehearse(lambda: select_every_kind(q, weights, cache, pools, None))
    watched.select_tokens(q, weights, cache, batch, pools, None)


def select_decode(
    q: Tensor,
    k_cache: Tensor,
    page_table: Tensor,
    visible_blocks: Tensor,
    token_topk: int,
    compress_ratio: int,
    decode_query_len: int,
    block_indices: Tensor,
    topk_backend: str = "auto",
) -> None:
    lengths, visible = visible_blocks[: len(page_table)], visible_blocks if decode_query_len > 1 else None
    batch = ks.Batch(page_table, lengths, visible=visible)
    _select(q, k_cache, batch, block_indices, token_topk // compress_ratio, topk_backend)


def select_prefill(
    q: Tensor,
    k_cache: Tensor,
    page_table: Tensor,
    query_start_loc: Tensor,
    visible_blocks: Tensor,
    token_topk: int,
    compress_ratio: int,
    max_query_len: int,
    block_indices: Tensor,
    max_seq_len: int,
    topk_backend: str = "auto",
) -> None:
    """`query_start_loc` counts the step's decode rows too."""
    table = page_table[:, : ceil_div(max_seq_len, compress_ratio * k_cache.shape[1])]
    starts = query_start_loc[: len(table) + 1] - query_start_loc[:1]
    batch = ks.Batch(table, starts[1:], starts, max_queries=max_query_len, visible=visible_blocks)
    _select(q, k_cache, batch, block_indices, token_topk // compress_ratio, topk_backend)
