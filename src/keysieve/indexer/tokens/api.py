"""`index_scores` and `select_tokens`: checks, allocation, and taking long prompts a few rows at a time."""

import functools

import torch
from torch import Tensor

from keysieve import checks
from keysieve.batch import Batch, batch_tensors, check_batch, flatten
from keysieve.caches.index import IndexCache, check_index_queries
from keysieve.indexer.scratch import DEFAULT_SCRATCH_BYTES, scratch_width
from keysieve.indexer.tokens.gated import plan_gated, select_gated
from keysieve.indexer.tokens.hopper.launch import Rows, serves
from keysieve.indexer.tokens.plan import rows_per_pass
from keysieve.indexer.tokens.scoring import copied_bytes, score_rows, take_rows
from keysieve.results import Selection
from keysieve.runtime import device as devices
from keysieve.runtime.ops import operator
from keysieve.selection.api import select_rows
from keysieve.selection.hints import HintBuffer
from keysieve.selection.outputs import check_separate, prepare, rows_of


def index_scores(
    q: Tensor, weights: Tensor, cache: IndexCache, batch: Batch, *, fill: bool = True, out: Tensor | None = None
) -> Tensor:
    """Scores every key that each row sees: `sum over heads of weights[h] * relu(q[h] . key)`.

    Args:
        q: [rows, heads, dim], in the cache's dtype. For an FP8 cache it is e4m3 with its scale folded into
            `weights`, or bf16 or fp16, which is quantised as `quantize_index_queries` does.
        weights: [rows, heads], signed.
        cache: the keys.
        batch: which of them each row sees.
        fill: write -inf for unseen keys. Without it they are left as they are.
        out: an fp32 [rows, capacity] buffer to write.

    Returns:
        fp32 [rows, capacity], by position.
    """
    _check(q, weights, cache, batch)
    shape = (q.shape[0], batch.capacity(cache.page_size))
    checks.optional_tensor("out", out, shape, (torch.float32,), q.device)
    if out is None:
        out = torch.empty(shape, dtype=torch.float32, device=q.device)
    _index_scores(q, weights, cache.buffer, cache.scale, *flatten(batch), fill, out)
    return out


def select_tokens(
    q: Tensor,
    weights: Tensor,
    cache: IndexCache,
    batch: Batch,
    k: int,
    *,
    hint: Tensor | HintBuffer | None = None,
    hint_shift: int | Tensor = 0,
    return_scores: bool = False,
    out: Selection | None = None,
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
) -> Selection:
    """The `topk` of `index_scores` over the keys that each row sees, with positions and slots.

    It allocates at most `scratch_bytes` beyond its results, however many rows there are.
    The other arguments are those of `index_scores` and `topk`.
    """
    _check(q, weights, cache, batch)
    checks.integer("scratch_bytes", scratch_bytes, 1)
    prepared = prepare(
        q.shape[0], k, torch.float32, q.device,
        requests=batch.requests, hint=hint, hint_shift=hint_shift, return_scores=return_scores, out=out,
    )  # fmt: skip
    _select_tokens(q, weights, cache.buffer, cache.scale, *flatten(batch), k, scratch_bytes, *prepared)
    return prepared.selection


def _check(q: Tensor, weights: Tensor, cache: IndexCache, batch: Batch) -> None:
    check_index_queries(q, cache)
    checks.tensor("weights", weights, q.shape[:2], checks.FLOATS, q.device)
    check_batch(batch, q, cache.page_size)


@operator(writes=("out",))
def _index_scores(
    q: Tensor, weights: Tensor, keys: Tensor, key_scale: float,
    table: Tensor, lengths: Tensor, starts: Tensor | None,
    max_queries: int | None, compression: int, visible: Tensor | None,
    fill: bool, out: Tensor,
) -> None:  # fmt: skip
    batch = Batch(table, lengths, starts, max_queries=max_queries, compression=compression, visible=visible)
    checks.separate({"out": out}, {"q": q, "weights": weights, "cache": keys, **batch_tensors(batch)})
    if out.numel():
        gpu = devices.gpu_of(q.device)
        score_rows(gpu, take_rows(gpu, q, weights, IndexCache(keys, key_scale), batch, slice(0, len(q))), out, fill)


@operator(writes=("positions", "slots", "chosen"))
def _select_tokens(
    q: Tensor, weights: Tensor, keys: Tensor, key_scale: float,
    table: Tensor, lengths: Tensor, starts: Tensor | None,
    max_queries: int | None, compression: int, visible: Tensor | None,
    k: int, scratch_bytes: int,
    hint: Tensor | None, hint_shifts: Tensor | None, hint_shift: int,
    positions: Tensor | None, slots: Tensor | None, chosen: Tensor | None,
) -> None:  # fmt: skip
    cache = IndexCache(keys, key_scale)
    batch = Batch(table, lengths, starts, max_queries=max_queries, compression=compression, visible=visible)
    out = Selection(positions, slots, chosen)
    check_separate(out, {"q": q, "weights": weights, "cache": keys, **batch_tensors(batch)})
    (rows, heads, _), capacity, gpu = q.shape, batch.capacity(cache.page_size), devices.gpu_of(q.device)
    query_bytes = copied_bytes(gpu, q, weights, cache)
    step = rows_per_pass(rows, capacity, query_bytes, scratch_bytes)
    if not rows or not k:
        return
    select = functools.partial(_select_from_matrix, gpu, step)
    if gpu and serves(gpu, cache, heads) and (gated := plan_gated(gpu, rows, capacity, k, query_bytes, scratch_bytes)):
        select, step = functools.partial(select_gated, gpu, gated), gated.rows
    for first in range(0, rows, step):
        part = slice(first, first + step)
        hints = hint[part] if hint is not None and len(hint) == rows else hint
        shift = hint_shift if hint_shifts is None else hint_shifts[part]
        select(take_rows(gpu, q, weights, cache, batch, part), k, hints, shift, rows_of(out, part))


def _select_from_matrix(
    gpu: devices.Gpu | None, step: int, rows: Rows, k: int, hint: Tensor | None, shift: int | Tensor, out: Selection
) -> None:
    """Every pass allocates for `step` rows, so that it gets the last one's memory."""
    (count, _, _), device, table, page_size = rows.q.shape, rows.q.device, rows.batch.page_table, rows.cache.page_size
    width = scratch_width(rows.batch.capacity(page_size))
    scores = torch.empty(step, width, dtype=torch.float32, device=device)[:count]
    found = torch.empty(2, count, dtype=torch.int32, device=device)
    score_rows(gpu, rows, scores, False, found, k if out.scores is None else 0)
    shifts, common = (shift, 0) if isinstance(shift, Tensor) else (None, shift)
    select_rows(scores, k, found[1], None, table, page_size, found[0], hint, shifts, common, *out)
