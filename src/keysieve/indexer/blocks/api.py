"""`block_scores` and `select_blocks`: checks, allocation, and taking long prompts a few rows at a time."""

from typing import Literal

import torch
from torch import Tensor

from keysieve import checks, reference
from keysieve.batch import Batch, batch_tensors, check_batch, flatten
from keysieve.caches.index import IndexCache, check_index_queries
from keysieve.indexer.blocks.launch import Forcing, Scoring, launch_block_scores
from keysieve.indexer.blocks.plan import rows_per_pass
from keysieve.indexer.scratch import DEFAULT_SCRATCH_BYTES, scratch_width
from keysieve.runtime import device as devices
from keysieve.runtime.ops import operator
from keysieve.runtime.sizes import ceil_div
from keysieve.selection.api import select_rows


def block_scores(
    q: Tensor,
    cache: IndexCache,
    batch: Batch,
    *,
    block_size: int = 128,
    reduce: Literal["max", "lse"] = "max",
    scale: float = 1.0,
    num_splits: int | None = None,
) -> Tensor:
    """Scores each block of keys for each head, from `scale * q . key` over the block's keys that the row sees.

    Args:
        q: [rows, heads, dim], in the cache's dtype. For an FP8 cache it is bf16, fp16 or e4m3, and is used as it is.
        cache: the keys, which all heads share.
        batch: which of them each row sees.
        block_size: the keys in a block. It need not match the page size.
        reduce: "max", or "lse" for the natural log-sum-exp. Both count a NaN product as -inf.
        scale: a positive factor.
        num_splits: the most thread blocks to share a row's keys among. It never changes the result.

    Returns:
        fp32 [rows, heads, ceil(capacity / block_size)]. Unseen blocks score -inf.
    """
    scoring = _checked(q, cache, batch, block_size, reduce, scale, num_splits)
    blocks = ceil_div(batch.capacity(cache.page_size), block_size)
    out = torch.empty(q.shape[0], q.shape[1], blocks, dtype=torch.float32, device=q.device)
    _block_scores(q, cache.buffer, cache.scale, *flatten(batch), *scoring, out)
    return out


def select_blocks(
    q: Tensor,
    cache: IndexCache,
    batch: Batch,
    k: int,
    *,
    block_size: int = 128,
    first: int = 0,
    local: int = 1,
    reduce: Literal["max", "lse"] = "max",
    scale: float = 1.0,
    num_splits: int | None = None,
    out: Tensor | None = None,
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
) -> Tensor:
    """Selects k blocks for each head: the `first` leading and `local` trailing visible ones, and the best of the rest.

    Ties go to the lowest block. It allocates at most `scratch_bytes` beyond its result, however many rows there are.
    The other arguments are those of `block_scores`.

    Returns:
        int32 [rows, heads, k], ascending and then -1; `out`, if it is given.
    """
    scoring = _checked(q, cache, batch, block_size, reduce, scale, num_splits)
    checks.integer("k", k, 0, checks.MAX_K)
    checks.integer("first", first, 0)
    checks.integer("local", local, 0)
    if first + local > k:
        raise ValueError(f"first + local is {first + local}; the forced blocks count within k, so it takes at most {k}")
    checks.integer("scratch_bytes", scratch_bytes, 1)
    shape = (q.shape[0], q.shape[1], k)
    checks.optional_tensor("out", out, shape, (torch.int32,), q.device)
    if out is None:
        out = torch.empty(shape, dtype=torch.int32, device=q.device)
    _select_blocks(q, cache.buffer, cache.scale, *flatten(batch), *scoring, first, local, scratch_bytes, out)
    return out


def _checked(
    q: Tensor, cache: IndexCache, batch: Batch, block_size: int, reduce: str, scale: float, num_splits: int | None
) -> Scoring:
    check_index_queries(q, cache)
    check_batch(batch, q, cache.page_size)
    checks.integer("block_size", block_size, 1, checks.MAX_BLOCK_SIZE)
    if reduce not in ("max", "lse"):
        raise ValueError(f"reduce is {reduce!r}; it takes 'max' or 'lse'")
    checks.number("scale", scale, above=0.0)
    checks.optional_integer("num_splits", num_splits, 1)
    return Scoring(block_size, reduce == "lse", float(scale), num_splits)


@operator(writes=("out",))
def _block_scores(
    q: Tensor, keys: Tensor, key_scale: float,
    table: Tensor, lengths: Tensor, starts: Tensor | None,
    max_queries: int | None, compression: int, visible: Tensor | None,
    block_size: int, lse: bool, scale: float, num_splits: int | None, out: Tensor,
) -> None:  # fmt: skip
    cache = IndexCache(keys, key_scale)
    batch = Batch(table, lengths, starts, max_queries=max_queries, compression=compression, visible=visible)
    if not out.numel():
        return
    gpu = devices.gpu_of(q.device)
    if gpu is None:
        owners = reference.rows_of(batch, len(q), cache.page_size)
        out.copy_(reference.block_scores(q, cache, table, owners, block_size, lse, scale))
    else:
        launch_block_scores(gpu, q, cache, batch, Scoring(block_size, lse, scale, num_splits), 0, out.flatten(0, 1))


@operator(writes=("out",))
def _select_blocks(
    q: Tensor, keys: Tensor, key_scale: float,
    table: Tensor, lengths: Tensor, starts: Tensor | None,
    max_queries: int | None, compression: int, visible: Tensor | None,
    block_size: int, lse: bool, scale: float, num_splits: int | None,
    first: int, local: int, scratch_bytes: int, out: Tensor,
) -> None:  # fmt: skip
    cache = IndexCache(keys, key_scale)
    batch = Batch(table, lengths, starts, max_queries=max_queries, compression=compression, visible=visible)
    checks.separate({"out": out}, {"q": q, "cache": keys, **batch_tensors(batch)})
    (rows, heads, k), capacity = out.shape, batch.capacity(cache.page_size)
    step = rows_per_pass(rows, heads, capacity, block_size, k, scratch_bytes)
    if not out.numel():
        return
    gpu = devices.gpu_of(q.device)
    if gpu is None:
        owners = reference.rows_of(batch, rows, cache.page_size)
        for offset in range(0, rows, step):
            part = slice(offset, offset + step)
            scores = reference.block_scores(q[part], cache, table, owners[part], block_size, lse, scale)
            counts = [ceil_div(seen, block_size) for _, seen in owners[part]]
            out[part] = reference.select_blocks(scores, counts, k, first, local)
            del scores
        return

    width = scratch_width(ceil_div(capacity, block_size))
    scratch = torch.empty(step * heads, width, dtype=torch.float32, device=q.device)
    ranked = torch.empty(step * heads, dtype=torch.int32, device=q.device)
    staging = None if out.is_contiguous() else torch.empty(step, heads, k, dtype=torch.int32, device=q.device)
    scoring = Scoring(block_size, lse, scale, num_splits)
    for offset in range(0, rows, step):
        target = out[offset : offset + step]
        chosen = (target if staging is None else staging[: len(target)]).view(-1, k)
        scores, forcing = scratch[: len(chosen)], Forcing(first, local, ranked[: len(chosen)], chosen)
        launch_block_scores(gpu, q, cache, batch, scoring, offset, scores, forcing)
        others = chosen[:, : k - local]
        select_rows(scores, k - local, forcing.lengths, None, None, 1, None, None, None, 0, others, None, None)
        if staging is not None:
            target.copy_(chosen.view_as(target))
