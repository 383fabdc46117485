"""Calls that fill an engine's buffers, and in a trial declare them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve import reference
from keysieve.integrations.engines import ties
from keysieve.integrations.engines.trial import Reference, is_watching, will_write
from keysieve.ops.attention.reference import Source


def topk(logits: Tensor, k: int, positions: Tensor, lengths: Tensor, starts: Tensor | None = None) -> None:
    will_write(positions, ties.of_logits(logits, lengths, starts))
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
    """The slots are for our own attention."""
    if is_watching():
        will_write(positions, scores := ties.of_tokens(q, weights, cache, batch))
        if (nominated := more.get("candidates_out")) is not None:
            will_write(nominated, ties.of_candidates(scores, more["block_size"]))
    ks.select_tokens(q, weights, cache, batch, positions.shape[1], out=ks.Selection(positions, slots), **more)


def select_blocks(q: Tensor, cache: ks.IndexCache, batch: ks.Batch, k: int, out: Tensor, **options: Any) -> Tensor:
    if is_watching():
        will_write(out, ties.of_blocks(q, cache, batch, options["block_size"]))
    return ks.select_blocks(q, cache, batch, k, out=out, **options)


def attention_of(
    parts: Sequence[Tensor], sources: Sequence[Source], scale: float, sinks: Tensor | None = None
) -> Reference:
    """For queries that come in `parts`, and slots [rows, k]."""

    def attend(row: int) -> Tensor:
        q = torch.cat([part[row] for part in parts], -1)
        return reference.attend(q, [(cache, slots[row]) for cache, slots in sources], scale, sinks).out

    return attend
