"""Scoring a run of a batch's rows, by whichever of the two kernels and the reference serves it."""

import torch
from torch import Tensor

from keysieve import checks, reference
from keysieve.batch import Batch
from keysieve.caches.index import IndexCache
from keysieve.indexer.tokens.hopper.launch import Rows, launch_hopper, serves
from keysieve.indexer.tokens.launch import launch_scores
from keysieve.indexer.tokens.queries import quantize_index_queries
from keysieve.runtime import fields
from keysieve.runtime.device import Gpu


def _needs_quantizing(q: Tensor, cache: IndexCache) -> bool:
    return cache.buffer.dtype not in checks.FLOATS and q.dtype != checks.FP8


def copied_bytes(gpu: Gpu | None, q: Tensor, weights: Tensor, cache: IndexCache) -> int:
    """The most that `take_rows` allocates for a row."""
    _, heads, dim = q.shape
    as_given = weights.dtype == torch.float32 and fields.in_vectors(q) and fields.in_vectors(weights)
    return heads * (dim + 4) if _needs_quantizing(q, cache) or (serves(gpu, cache, heads) and not as_given) else 0


def take_rows(gpu: Gpu | None, q: Tensor, weights: Tensor, cache: IndexCache, batch: Batch, part: slice) -> Rows:
    """The rows `part`, in the form that `score_rows` takes."""
    total, q, weights = len(q), q[part], weights[part]
    if _needs_quantizing(q, cache):
        q, weights = quantize_index_queries(q, weights)
    if serves(gpu, cache, q.shape[1]):
        q = fields.vectors(q)
        weights = fields.vectors(weights.to(torch.float32, memory_format=torch.contiguous_format))
    return Rows(q, weights, cache, batch, part.start, total)


def score_rows(
    gpu: Gpu | None, rows: Rows, out: Tensor, fill: bool, found: Tensor | None = None, skip_up_to: int = 0
) -> None:
    """Leaves the rows' requests and lengths in `found` [2, rows]. Rows of at most `skip_up_to` keys may go unscored."""
    q, weights, cache, batch, offset, total = rows
    if gpu is None:
        _score_by_reference(rows, out, fill, found)
    elif not serves(gpu, cache, q.shape[1]):
        launch_scores(gpu, q, weights, cache, batch, offset, total, out, fill, found)
    elif out.stride(1) == 1:
        launch_hopper(gpu, rows, "all", out, fill=fill, skip_up_to=skip_up_to, found=found)
    else:
        dense = out.clone(memory_format=torch.contiguous_format)
        score_rows(gpu, rows, dense, fill, found, skip_up_to)
        out.copy_(dense)


def _score_by_reference(rows: Rows, out: Tensor, fill: bool, found: Tensor | None) -> None:
    q, weights, cache, batch, offset, total = rows
    owners = reference.rows_of(batch, total, cache.page_size)[offset : offset + len(q)]
    if found is not None:
        found.copy_(torch.tensor(owners, device=q.device).T)
    capacity = batch.capacity(cache.page_size)
    step = max(1, (1 << 22) // max(capacity, 1))
    for first in range(0, len(q), step):
        some = slice(first, first + step)
        scores = reference.index_scores(q[some], weights[some], cache, batch.page_table, owners[some])
        for line, values, (_, seen) in zip(out[some], scores, owners[some], strict=True):
            line[: capacity if fill else seen] = values[: capacity if fill else seen]
