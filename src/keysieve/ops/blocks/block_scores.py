"""`block_scores`."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from keysieve.batch import parameter as batches
from keysieve.batch.host import Batch, check_batch, checked_capacity
from keysieve.batch.packed import paged
from keysieve.batch.reference import rows_of
from keysieve.caches.index import IndexCache, check_index_queries
from keysieve.caches.write import key_cache
from keysieve.kernels.common.block_scoring import ScoreBlocks
from keysieve.kernels.portable.block_scores import launch as portable
from keysieve.kernels.sm90.block_scores import launch as sm90
from keysieve.ops.autograd.refusal import refuse, wanted
from keysieve.ops.blocks import reference as definition
from keysieve.runtime import checks
from keysieve.runtime.backends import Call, reference
from keysieve.runtime.explain import explainable
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Group, Leaf, Option
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import Sizes

AXES = ("rows", "heads", "dim")
PARAMETERS: dict[str, Leaf | Group] = {  # those that it shares with `select_blocks`
    "q": Array("rows _ _", vectors=True),
    "cache": key_cache(IndexCache),
    "batch": batches.BATCH,
    "block_size": Option(int),
    "reduce": Option(str),
    "scale": Option(float),
    "num_splits": Option(int, optional=True),
}


@explainable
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
        num_splits: the most CTAs to share a row's keys among. It never changes the result.

    Returns:
        fp32 [rows, heads, ceil(capacity / block_size)]. Unseen blocks score -inf.
    """
    checks.instance("cache", cache, IndexCache)
    checks.integer("block_size", block_size, 1, limit=checks.MAX_BLOCK_SIZE)
    batch = paged(batch, q, cache)
    rows, heads, _ = checks.shape_of("q", q, AXES)
    out = q.new_empty(rows, heads, ceil_div(checked_capacity(batch, cache.page_size), block_size), dtype=torch.float32)
    BLOCK_SCORES.run(q, cache, batch, block_size, reduce, scale, num_splits, out)
    return refuse("block_scores", {"q": q, "cache": cache}, out)[0] if wanted(q, cache) else out


def check_inputs(args: Arguments) -> None:
    q, cache, batch, block_size, reduce, scale, num_splits = args[:7]
    check_index_queries(q, cache)
    check_batch(batch, q)
    checks.integer("block_size", block_size, 1, limit=checks.MAX_BLOCK_SIZE)
    if not isinstance(reduce, str) or reduce not in ("max", "lse"):
        raise ValueError(f"reduce is {reduce!r}; it takes 'max' or 'lse'")
    checks.positive_fp32("scale", scale)
    checks.positive_fp32("scale × cache.scale", scale * cache.scale)
    checks.optional_integer("num_splits", num_splits, 1)


def check_sizes(call: Call, sizes: Sizes) -> None:
    batches.check_sizes(call.batch, call.cache.buffer.shape[1], sizes)


def _check(args: Arguments) -> None:
    check_inputs(args)
    checks.tensor("out", args.out, (*args.q.shape[:2], "blocks"), (torch.float32,), args.q.device)


def _check_sizes(call: Call, sizes: Sizes) -> None:
    check_sizes(call, sizes)
    if sizes.blocks != (blocks := ceil_div(sizes.columns * call.cache.buffer.shape[1], call.block_size)):
        raise ValueError(f"out has {sizes.blocks} blocks; it takes {blocks}")


def scores_of(args: Arguments, some: slice, owners: Sequence[tuple[int, int]]) -> Tensor:
    """By the reference, for some rows with these `rows_of`."""
    options = args.block_size, args.reduce == "lse", args.scale
    return definition.block_scores(args.q[some], args.cache, args.batch.page_table, owners, *options)


def _by_reference(args: Arguments) -> None:
    args.out.copy_(scores_of(args, slice(None), rows_of(args.batch, len(args.q), args.cache.page_size)))


BLOCK_SCORES = Operation(
    "block_scores",
    {**PARAMETERS, "out": Array("rows _ blocks", written=True, contiguous=True)},
    _check,
    [sm90.backend(ScoreBlocks), portable.backend(ScoreBlocks), reference(_by_reference)],
    _check_sizes,
)
