"""SGLang's top-k, and its block indexer for MiniMax-M3. The scores are never written, and ties always go low.

As the peer's does, the top-k lets the next kernel start only after selecting, unless `trigger_at_entry`.
"""

from typing import Literal

import torch
from torch import Tensor

import keysieve as ks
from keysieve import formats
from keysieve.caches.base import check_scale
from keysieve.compat._shared import check_offsets, drop_in, only, peers_topk
from keysieve.runtime import checks
from keysieve.runtime.shortcut import shortcut

__all__ = [
    "flash_decode_with_topk_idx",
    "flash_prefill_with_topk_index",
    "plan_topk_v2",
    "topk_transform_packed_v2",
    "topk_transform_paged_v2",
    "topk_transform_ragged_v2",
]

Reduce = Literal["max", "lse"]

_TOPK_NAMES = {"lengths": "seq_lens", "starts": "row_starts", "page_table": "page_tables", "requests": "row_to_batch"}
_TOPK_NAMES |= {"out.slots": "out_page_indices", "out.positions": "out_raw_indices"}
_BLOCK_NAMES = {"buffer": "k_cache", "k": "topk", "reduce": "score_type", "first + local": "init_blocks + local_blocks"}
_BLOCK_NAMES |= {"first": "init_blocks", "local": "local_blocks", "max_queries": "max_seqlen_q"}


def _width(name: str, out: Tensor, scores: Tensor) -> int:
    """An output's width is k."""
    checks.tensor("scores", scores, ("rows", "width"), checks.FLOATS)
    checks.tensor(name, out, (len(scores), "k"), (torch.int32,), scores.device)
    checks.integer(f"{name}' width", out.shape[1], 0, limit=checks.MAX_K)
    return out.shape[1]


def plan_topk_v2(seq_lens: Tensor, static_threshold: int = -1, *, out: Tensor | None = None) -> Tensor:
    """An unwritten placeholder of the peer's shape: nothing needs planning."""
    rows = checks.shape_of("seq_lens", seq_lens, ("rows",))[0]
    return seq_lens.new_empty(rows + 1, 2) if out is None else checks.is_tensor("out", out)


@drop_in(_TOPK_NAMES)
@shortcut("metadata")
def topk_transform_paged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor | None,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    """Writes slots, and positions too if asked; without a table, only positions. k is the output's width."""
    if page_tables is None:
        only("out_raw_indices, without page_tables,", out_raw_indices, None)
    out = ks.Selection(out_page_indices) if page_tables is None else ks.Selection(out_raw_indices, out_page_indices)
    k = _width("out_page_indices", out_page_indices, scores)
    checks.flag("trigger_at_entry", trigger_at_entry)
    peers_topk(scores, k, out, seq_lens, paging=(page_tables, page_size, None), release_early=bool(trigger_at_entry))


@drop_in(_TOPK_NAMES | {"out.positions": "out_indices", "offsets": "out_offsets"})
@shortcut()
def topk_transform_ragged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """Writes positions plus each row's offset."""
    check_offsets("out_offsets", out_offsets, "scores", scores)
    k = _width("out_indices", out_indices, scores)
    peers_topk(scores, k, ks.Selection(out_indices), seq_lens, row_starts, offsets=out_offsets, release_early=False)


@drop_in(_TOPK_NAMES)
@shortcut()
def topk_transform_packed_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    row_starts: Tensor,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """Writes the slots of rows that start at `row_starts`, through row `row_to_batch` of the table."""
    k, out = _width("out_page_indices", out_page_indices, scores), ks.Selection(None, out_page_indices)
    peers_topk(scores, k, out, seq_lens, row_starts, paging=(page_tables, page_size, row_to_batch), release_early=False)


def pages_of(
    k_cache: Tensor, k_scale: float | None, req_to_token: Tensor, slot_ids: Tensor, page_size: int
) -> tuple[ks.IndexCache, Tensor]:
    """The slot-major cache as pages, and the requests' whole rows of those: a maximum on the host may be stale."""
    checks.tensor("k_cache", k_cache, ("slots", 1, "dim"), (*checks.HALVES, checks.FP8))
    checks.tensor("req_to_token", req_to_token, ("requests", "tokens"), checks.INTEGERS, k_cache.device)
    checks.tensor("slot_ids", slot_ids, ("B",), checks.INTEGERS, k_cache.device)
    checks.sizes(page_size=page_size, **{"req_to_token's lines": len(req_to_token), "k_cache's slots": len(k_cache)})
    k_scale = 1.0 if k_scale is None else k_scale
    check_scale("k_scale", k_scale, formats.identify("index", "k_cache", k_cache, None))
    page_size = 1 if len(k_cache) % page_size else page_size
    cache = ks.IndexCache(torch.unflatten(k_cache[:, 0], 0, (-1, page_size)), k_scale)
    return cache, req_to_token[:, ::page_size][slot_ids % len(req_to_token)] // page_size


def _select(
    q: Tensor,
    cache: ks.IndexCache,
    batch: ks.Batch,
    block_size: int,
    k: int,
    forced: tuple[int, int],
    reduce: Reduce,
    sm_scale: float | None,
    q_scale: float | None,
) -> Tensor:
    checks.tensor("q", q, ("rows", "heads", "dim"), (*checks.HALVES, checks.FP8))
    scale = 1.0
    for name, factor in (("sm_scale", cache.dim**-0.5 if sm_scale is None else sm_scale), ("q_scale", q_scale)):
        if factor is not None:
            checks.positive_fp32(name, factor)
            scale *= factor
    blocks = ks.select_blocks(
        q, cache, batch, k, block_size=block_size, first=forced[0], local=forced[1], reduce=reduce, scale=scale
    )
    return blocks.transpose(0, 1).contiguous()


@drop_in(_BLOCK_NAMES | {"block_size": "block_size_k"})
def flash_prefill_with_topk_index(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    sink: Tensor | None,
    req_to_token: Tensor,
    slot_ids: Tensor,
    cu_seqlens: Tensor,
    seq_lens: Tensor,
    prefix_lens: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_size_q: int,
    block_size_k: int,
    topk: int,
    init_blocks: int = 1,
    local_blocks: int = 2,
    sm_scale: float | None = None,
    score_type: Reduce = "max",
    disable_index_value: bool = False,
    cu_seqblocks_q: Tensor | None = None,
    max_seqblock_q: int | None = None,
    all_seqblock_q: int | None = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    page_size: int = 1,
) -> tuple[None, Tensor]:
    """The score-only mode. Returns no attention output, and the blocks [heads, rows, k]."""
    only("disable_index_value", disable_index_value, True)
    only("block_size_q", block_size_q, 1)
    only("sink", sink, None)
    cache, table = pages_of(k_cache, k_scale, req_to_token, slot_ids, page_size)
    checks.tensor("cu_seqlens", cu_seqlens, (len(table) + 1,), checks.INTEGERS, table.device)
    checks.tensor("prefix_lens", prefix_lens, (len(table),), checks.INTEGERS, table.device)
    batch = ks.Batch(table, prefix_lens + cu_seqlens.diff(), cu_seqlens, max_queries=max_seqlen_q)
    return None, _select(
        q, cache, batch, block_size_k, topk, (init_blocks, local_blocks), score_type, sm_scale, q_scale
    )


@drop_in(_BLOCK_NAMES | {"lengths": "seq_lens"})
def flash_decode_with_topk_idx(
    q: Tensor,
    sink: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    req_to_token: Tensor,
    seq_lens: Tensor,
    max_seqlen: int,
    slot_ids: Tensor,
    block_size: int,
    topk: int,
    init_blocks: int,
    local_blocks: int,
    sm_scale: float | None = None,
    score_type: Reduce = "max",
    disable_index_value: bool = False,
    use_dense_main_attn: bool = False,
    page_size: int = 1,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> tuple[None, Tensor, None]:
    """The score-only mode, for one row a request. Returns no attention output, the blocks [heads, B, k], and None."""
    only("disable_index_value", disable_index_value, True)
    only("use_dense_main_attn", use_dense_main_attn, False)
    only("sink", sink, None)
    cache, table = pages_of(k_cache, k_scale, req_to_token, slot_ids, page_size)
    batch = ks.Batch(table, seq_lens)
    return (
        None,
        _select(q, cache, batch, block_size, topk, (init_blocks, local_blocks), score_type, sm_scale, q_scale),
        None,
    )
