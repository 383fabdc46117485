"""Each kind of selection's scores by the reference, which tell a tie from a wrong key. Few rows ever need them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve import reference
from keysieve.integrations.engines.agreement import Scores
from keysieve.runtime.sizes import ceil_div


def _own_pages(
    batch: ks.Batch, rows: int, cache: ks.IndexCache
) -> Callable[[int], tuple[Tensor, list[tuple[int, int]]]]:
    """A row as the reference takes it. Its table ends with its keys, as later entries may name unmapped memory."""
    owners = functools.cache(lambda: reference.rows_of(batch, rows, cache.page_size))

    def alone(row: int) -> tuple[Tensor, list[tuple[int, int]]]:
        request, seen = owners()[row]
        return batch.page_table[request, None, : max(1, ceil_div(seen, cache.page_size))], [(0, seen)]

    return alone


def of_logits(logits: Tensor, lengths: Tensor, starts: Tensor | None = None) -> Scores:
    def scores(row: int) -> Tensor:
        start = 0 if starts is None else int(starts[row])
        return logits[row, None, start : start + int(lengths[row])].float()

    return scores


def of_tokens(q: Tensor, weights: Tensor, cache: ks.IndexCache, batch: ks.Batch) -> Scores:
    alone = _own_pages(batch, len(q), cache)
    return lambda row: reference.index_scores(q[row, None], weights[row, None], cache, *alone(row))


def of_candidates(of_keys: Scores, block_size: int) -> Scores:
    return lambda row: torch.max_pool1d(of_keys(row), block_size, ceil_mode=True)


def of_blocks(q: Tensor, cache: ks.IndexCache, batch: ks.Batch, block_size: int, **reduction: Any) -> Scores:
    alone = _own_pages(batch, len(q), cache)
    return lambda row: reference.block_scores(q[row, None], cache, *alone(row), block_size, **reduction)[0]


def renamed(by_position: Scores, name: Callable[[int, Tensor], Tensor]) -> Scores:
    """For lists that hold `name(row, positions)`, such as slots."""

    def scores(row: int) -> Tensor:
        own = by_position(row)[0]
        seen = (own != -math.inf).nonzero()[:, 0]
        names = name(row, seen).long()
        return own.new_full((int(names.max()) + 1 if len(seen) else 0,), -math.inf).scatter_(0, names, own[seen])[None]

    return scores


def of_slots(q: Tensor, weights: Tensor, cache: ks.IndexCache, batch: ks.Batch) -> Scores:
    alone, by_position = _own_pages(batch, len(q), cache), of_tokens(q, weights, cache, batch)
    return renamed(by_position, lambda row, seen: reference.slots_of(alone(row)[0][0], cache.page_size, seen))
