"""Binding the Triton scorer to one signature's operands."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from keysieve import formats
from keysieve.formats import index_tiles
from keysieve.kernels.common.token_scoring import Scorer
from keysieve.kernels.portable.token_scores.kernel import token_score_kernel
from keysieve.kernels.portable.token_scores.plan import MAX_ROWS_PER_TILE, ScorePlan, plan_scores
from keysieve.runtime.backends import Backend, Call, Prepared
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import Sizes, given
from keysieve.runtime.triton_kernels import strides, triton_launch, wide


class _Shape(NamedTuple):
    rows: int
    keys: int
    heads: int
    head_block: int
    dim: int
    dim_block: int
    native_fp8: bool
    halves: bool = False  # whether the queries and keys have 16 bits


class PortableScorer(Scorer):
    """For any head count and dim."""

    def _plan(self, rows: int, rows_per_request: int, capacity: int) -> ScorePlan:
        return plan_scores(self._inputs.call.gpu, rows, rows_per_request, capacity, *self._inputs.q.shape[1:])

    @functools.cached_property
    def _launch(self) -> Callable[[ScorePlan], Launch]:
        return functools.cache(self._bind)

    def _bind(self, plan: ScorePlan) -> Launch:
        inputs, cache = self._inputs, self._inputs.cache
        (_, heads, dim), native_fp8, halves = inputs.q.shape, inputs.call.gpu.uses("FP8"), inputs.q.dtype.itemsize == 2
        arguments = {
            **inputs.batch.triton_arguments(),
            "queries": (inputs.q, *strides(inputs.q), inputs.weights, *strides(inputs.weights)),
            "buffer": cache.buffer,
            "pages": wide(cache.buffer.shape[0]),
            "cache_scale": cache.scale,
            "out": self._out,
            "row_requests": self._found[0],
            "row_lengths": self._found[1],
            "SHAPE": _Shape(plan.rows, plan.keys, heads, plan.head_block, dim, plan.dim_block, native_fp8, halves),
            "PAGE_SIZE": inputs.batch.page_size,
            "ENTRY_KEYS": inputs.batch.entry_keys,
            "LAYOUT": formats.named(cache.format).layout,
            "FILL": self._fill,
        }
        return triton_launch(
            inputs.call,
            "score",
            token_score_kernel,
            (given("tiles"), given("splits")),
            arguments,
            num_warps=plan.warps,
            num_stages=plan.stages,
            enable_fp_fusion=False,  # which products fuse could differ between tile shapes, and with it the bits
        )

    def step(self, sizes: Sizes, offset: int, count: int, **values: int) -> Step:
        batch = self._inputs.batch
        plan = self._plan(count, min(batch.rows_per_request(sizes), count), batch.capacity(sizes))
        launch, tiles = self._launch(plan._replace(splits=1)), ceil_div(count, plan.rows)
        return launch.bind(offset=offset, count=count, tiles=tiles, splits=plan.splits, **values), launch, plan

    def variants(self) -> Iterable[Launch]:
        most = min(MAX_ROWS_PER_TILE, self._inputs.batch.most_rows_per_request)
        return {self._launch(self._plan(rows, rows, 0)) for rows in range(1, most + 1)}


def backend(prepare: Callable[[type[Scorer], Call], Prepared]) -> Backend:
    return Backend("portable", functools.partial(prepare, PortableScorer), index_tiles.declines)
