"""Binding the Triton scorer to one signature's operands."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from keysieve import formats
from keysieve.ops.token_scores.inputs import Inputs
from keysieve.ops.token_scores.portable.kernel import score_kernel
from keysieve.ops.token_scores.portable.plan import MAX_ROWS_PER_TILE, ScorePlan, plan_scores
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import COUNT, OFFSET, Operand, Sizes, given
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


class PortableScorer:
    """A `Scorer` for any head count and dim."""

    def __init__(
        self,
        inputs: Inputs,
        out: Operand,
        *,
        fill: bool = False,
        found: tuple[Operand, Operand] | None = None,
        skip_up_to: int = 0,
    ) -> None:
        self._inputs, self._out, self._fill, self._found = inputs, out, fill, found or (None, None)
        self._launch = functools.cache(self._bind)

    def _plan(self, rows: int, rows_per_request: int, capacity: int) -> ScorePlan:
        return plan_scores(self._inputs.call.gpu, rows, rows_per_request, capacity, *self._inputs.q.shape[1:])

    def _bind(self, plan: ScorePlan) -> Launch:
        inputs, cache = self._inputs, self._inputs.cache
        _, heads, dim = inputs.q.shape
        arguments = {
            **inputs.batch.triton_arguments(),
            "queries": (inputs.q, *strides(inputs.q), inputs.weights, *strides(inputs.weights)),
            "buffer": cache.buffer,
            "buffer_strides": cache.buffer.strides,
            "pages": wide(cache.buffer.shape[0]),
            "cache_scale": cache.scale,
            "offset": OFFSET,
            "count": COUNT,
            "out": self._out,
            "out_strides": strides(self._out),
            "row_requests": self._found[0],
            "row_lengths": self._found[1],
            "SHAPE": _Shape(
                plan.rows,
                plan.keys,
                heads,
                plan.head_block,
                dim,
                plan.dim_block,
                inputs.call.gpu.native_fp8,
                inputs.q.dtype.itemsize == 2,
            ),
            "PAGE_SIZE": inputs.batch.page_size,
            "ENTRY_KEYS": inputs.batch.entry_keys,
            "LAYOUT": formats.named(cache.format).layout,
            "FILL": self._fill,
        }
        return triton_launch(
            inputs.call,
            "score",
            score_kernel,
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
