"""`index_scores`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from keysieve.batch import parameter as batches
from keysieve.batch.host import Batch, check_batch, checked_capacity
from keysieve.batch.packed import paged
from keysieve.batch.reference import rows_of
from keysieve.caches.index import IndexCache, check_index_queries
from keysieve.caches.write import key_cache
from keysieve.kernels.common.passes import slices
from keysieve.kernels.common.token_scoring import ScoreTokens
from keysieve.kernels.portable.token_scores import launch as portable
from keysieve.kernels.sm90.token_scores import launch as sm90
from keysieve.ops.autograd.refusal import refuse, wanted
from keysieve.ops.indexer import reference as definition
from keysieve.runtime import checks
from keysieve.runtime.backends import Call, reference
from keysieve.runtime.explain import explainable
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Group, Leaf, Option
from keysieve.runtime.symbols import Sizes

AXES = ("rows", "heads", "dim")
PARAMETERS: dict[str, Leaf | Group] = {  # those that every token indexer's operation starts with
    "q": Array("rows _ _", vectors=True),
    "weights": Array("rows _", vectors=True),
    "cache": key_cache(IndexCache),
    "batch": batches.BATCH,
}
_REFERENCE_SCORES_AT_ONCE = 1 << 22


@explainable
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
    batch = paged(batch, q, cache)
    if out is None:
        checks.instance("cache", cache, IndexCache)
        rows = checks.shape_of("q", q, AXES)[0]
        out = q.new_empty(rows, checked_capacity(batch, cache.page_size), dtype=torch.float32)
    INDEX_SCORES.run(q, weights, cache, batch, fill, out)
    if wanted(q, weights, cache):
        return refuse("index_scores", {"q": q, "weights": weights, "cache": cache}, out)[0]
    return out


def check_inputs(args: Arguments) -> None:
    check_index_queries(args.q, args.cache)
    checks.tensor("weights", args.weights, args.q.shape[:2], checks.FLOATS, args.q.device)
    check_batch(args.batch, args.q)


def _check(args: Arguments) -> None:
    check_inputs(args)
    checks.flag("fill", args.fill)
    shape = args.q.shape[0], args.batch.capacity(args.cache.page_size)
    checks.tensor("out", args.out, shape, (torch.float32,), args.q.device)


def _check_sizes(call: Call, sizes: Sizes) -> None:
    page_size = call.cache.buffer.shape[1]
    batches.check_sizes(call.batch, page_size, sizes)
    if sizes.width != (capacity := sizes.columns * page_size):
        raise ValueError(f"out has shape {[sizes.rows, sizes.width]}; it takes {[sizes.rows, capacity]}")


def scores_in_passes(args: Arguments, step: int) -> Iterator[tuple[slice, list[tuple[int, int]], Tensor]]:
    """By the reference, for `step` rows at a time: which they are, their `rows_of` and their scores."""
    q, weights, cache, batch = args[:4]
    owners = rows_of(batch, len(q), cache.page_size)
    for some in slices(0, len(q), step):
        queries = definition.as_scored(q[some], weights[some], cache)
        yield some, owners[some], definition.index_scores(*queries, cache, batch.page_table, owners[some])


def _by_reference(args: Arguments) -> None:
    capacity = args.out.shape[1]
    for some, owners, scores in scores_in_passes(args, max(1, _REFERENCE_SCORES_AT_ONCE // max(capacity, 1))):
        for row, values, (_, seen) in zip(args.out[some], scores, owners, strict=True):
            row[: capacity if args.fill else seen] = values[: capacity if args.fill else seen]


INDEX_SCORES = Operation(
    "index_scores",
    {**PARAMETERS, "fill": Option(bool), "out": Array("rows width", written=True, vectors=True)},
    _check,
    [sm90.backend(ScoreTokens), portable.backend(ScoreTokens), reference(_by_reference)],
    _check_sizes,
)
