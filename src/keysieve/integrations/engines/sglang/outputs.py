"""What a trial compares, for the hooks that are plain drop-ins. Each function takes its hook's arguments."""

from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve import reference
from keysieve.compat.sglang import pages_of
from keysieve.integrations.engines import ties
from keysieve.integrations.engines.trial import Sample, will_return, will_write


def vectors(*_: object, **__: object) -> None:
    will_return(lambda out, some: some(out))


def paged_logits(
    self: Any, q_fp8: Tensor, kv_cache_fp8: Tensor, weights: Tensor, context_lens: Tensor, *_: object, **__: object
) -> None:
    """Past a row's length they may hold anything."""

    def seen(logits: Tensor, some: Sample) -> Tensor:
        lengths = some(context_lens.reshape(len(q_fp8), -1).expand(-1, q_fp8.shape[1]).reshape(-1, 1))
        longest = int(lengths.max())
        return some(logits)[:, :longest].where(torch.arange(longest, device=logits.device) < lengths, 0)

    will_return(seen)


def paged_topk(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor | None = None,
    out_raw_indices: Tensor | None = None,
    *,
    row_starts: Tensor | None = None,
    row_to_batch: Tensor | None = None,
    **_: object,
) -> None:
    """Also for rows that are packed end to end."""

    def slots(row: int, positions: Tensor) -> Tensor:
        if page_tables is None:
            return positions
        return reference.slots_of(page_tables[row if row_to_batch is None else row_to_batch[row]], page_size, positions)

    by_position = ties.of_logits(scores, seq_lens, row_starts)
    will_write(out_page_indices[: len(scores)], ties.renamed(by_position, slots))
    if out_raw_indices is not None:
        will_write(out_raw_indices[: len(scores)], by_position)


def ragged_topk(
    scores: Tensor,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    **_: object,
) -> None:
    by_position = ties.of_logits(scores, seq_lens, row_starts)
    will_write(out_indices, ties.renamed(by_position, lambda row, positions: positions + out_offsets[row]))


def blocks(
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
    *_: object,
    sm_scale: float | None = None,
    score_type: str = "max",
    q_scale: float | None = None,
    k_scale: float | None = None,
    page_size: int = 1,
    **__: object,
) -> None:
    def scores(row: int) -> Tensor:
        cache, table = pages_of(k_cache, k_scale, req_to_token, slot_ids, page_size)
        batch = ks.Batch(table, prefix_lens + cu_seqlens.diff(), cu_seqlens)
        scale = (sm_scale or cache.dim**-0.5) * (q_scale or 1.0)
        return ties.of_blocks(q, cache, batch, block_size_k, lse=score_type == "lse", scale=scale)(row)

    will_return(lambda result, some: some(result[1].transpose(0, 1)), scores)
