"""Selections that fill an engine's buffers. In a trial, they say where they write, and how to tell a tie."""

import functools
from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve import reference
from keysieve.integrations.engines.trial import is_watching, will_write


def topk(logits: Tensor, k: int, positions: Tensor, lengths: Tensor, starts: Tensor | None = None) -> None:
    def scores(row: int) -> Tensor:
        start = 0 if starts is None else int(starts[row])
        return logits[row, None, start : start + int(lengths[row])].float()

    will_write(positions, scores)
    ks.topk(logits, k, lengths=lengths, starts=starts, out=ks.Selection(positions))


def select_tokens(
    q: Tensor,
    weights: Tensor,
    cache: ks.IndexCache,
    batch: ks.Batch,
    positions: Tensor,
    slots: Tensor | None,
    **more: Any,
) -> None:
    if is_watching():
        rows = functools.cache(lambda: reference.rows_of(batch, len(q), cache.page_size))

        def scores(row: int) -> Tensor:
            return reference.index_scores(q[row, None], weights[row, None], cache, batch.page_table, [rows()[row]])

        will_write(positions, scores)
        if (nominated := more.get("candidates_out")) is not None:
            size = more["block_size"]
            will_write(nominated, lambda row: torch.max_pool1d(scores(row), size, ceil_mode=True))
    ks.select_tokens(q, weights, cache, batch, positions.shape[1], out=ks.Selection(positions, slots), **more)


def select_blocks(q: Tensor, cache: ks.IndexCache, batch: ks.Batch, k: int, out: Tensor, **options: Any) -> Tensor:
    if is_watching():
        rows, size = functools.cache(lambda: reference.rows_of(batch, len(q), cache.page_size)), options["block_size"]
        will_write(
            out, lambda row: reference.block_scores(q[row, None], cache, batch.page_table, [rows()[row]], size)[0]
        )
    return ks.select_blocks(q, cache, batch, k, out=out, **options)
