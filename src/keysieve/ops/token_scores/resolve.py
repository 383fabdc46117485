"""`index_scores`' parameters, checks and back ends."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from keysieve import formats
from keysieve.batch import parameter as batches
from keysieve.batch.host import Batch
from keysieve.batch.reference import rows_of
from keysieve.caches.index import IndexCache
from keysieve.formats import index_tiles
from keysieve.ops.passes import passes
from keysieve.ops.quantize_queries.reference import quantize_queries
from keysieve.ops.token_scores import inputs
from keysieve.ops.token_scores import reference as definition
from keysieve.ops.token_scores.portable.launch import PortableScorer
from keysieve.ops.token_scores.sm90 import launch as sm90
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, reference
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Option
from keysieve.runtime.symbols import Sizes

_REFERENCE_SCORES_AT_ONCE = 1 << 22


def _check(q: Tensor, weights: Tensor, cache: IndexCache, batch: Batch, fill: bool, out: Tensor) -> None:
    inputs.check(q, weights, cache, batch)
    checks.flag("fill", fill)
    checks.tensor("out", out, (q.shape[0], batch.capacity(cache.page_size)), (torch.float32,), q.device)


def _check_sizes(call: Call, sizes: Sizes) -> None:
    page_size = call.cache.buffer.shape[1]
    batches.check_sizes(call.batch, page_size, sizes)
    if sizes.width != (capacity := sizes.columns * page_size):
        raise ValueError(f"out has shape {[sizes.rows, sizes.width]}; it takes {[sizes.rows, capacity]}")


class _Kernel:
    def __init__(self, scorer: type[inputs.Scorer], in_vectors: bool, call: Call) -> None:
        self._scratch = Scratch(call.device)
        self._inputs = inputs.Inputs(call, self._scratch, in_vectors)
        self._scorer = scorer(self._inputs, call.copies.dense(call.out) if in_vectors else call.out, fill=call.fill)

    def plan(self, sizes: Sizes) -> Sequence[Step]:
        rows = sizes.rows
        if not sizes.width:
            return ()
        return [*self._scratch.steps(step=rows), *self._inputs.steps(0, rows), self._scorer.step(sizes, 0, rows)]

    def variants(self) -> Iterable[Launch]:
        return [*self._inputs.launches, *self._scorer.variants()]


def queries_by_reference(q: Tensor, weights: Tensor, cache: IndexCache) -> tuple[Tensor, Tensor]:
    """As they are scored against `cache`."""
    if inputs.needs_quantizing(q.dtype, cache.format):
        return quantize_queries(q, weights, formats.named(cache.format).power_of_two_queries)
    return q, weights


def scores_by_reference(
    q: Tensor, weights: Tensor, cache: IndexCache, batch: Batch, owners: Sequence[tuple[int, int]]
) -> Tensor:
    return definition.index_scores(*queries_by_reference(q, weights, cache), cache, batch.page_table, owners)


def _by_reference(q: Tensor, weights: Tensor, cache: IndexCache, batch: Batch, fill: bool, out: Tensor) -> None:
    owners, capacity = rows_of(batch, len(q), cache.page_size), out.shape[1]
    for offset, count in passes(len(q), max(1, _REFERENCE_SCORES_AT_ONCE // max(capacity, 1))):
        some = slice(offset, offset + count)
        scores = scores_by_reference(q[some], weights[some], cache, batch, owners[some])
        for line, values, (_, seen) in zip(out[some], scores, owners[some], strict=True):
            line[: capacity if fill else seen] = values[: capacity if fill else seen]


def portable_declines(call: Call) -> str | None:
    return index_tiles.declines(call.cache.format)


INDEX_SCORES = Operation(
    "index_scores",
    {**inputs.PARAMETERS, "fill": Option(bool), "out": Array("rows width", written=True, vectors=True)},
    _check,
    [
        Backend("sm90", "hopper", functools.partial(_Kernel, sm90.HopperScorer, True), sm90.declines),
        Backend("portable", "gpu", functools.partial(_Kernel, PortableScorer, False), portable_declines),
        reference(_by_reference),
    ],
    _check_sizes,
)
