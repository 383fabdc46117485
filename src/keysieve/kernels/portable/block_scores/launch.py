"""Binding the block scorer to one signature's operands."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from keysieve import formats
from keysieve.batch.device import count_tiles
from keysieve.batch.parameter import PagedBatch
from keysieve.formats import index_tiles
from keysieve.kernels.common.block_scoring import Forcing, Scorer
from keysieve.kernels.portable.block_scores.kernel import block_score_kernel
from keysieve.kernels.portable.block_scores.plan import BlockPlan, plan_blocks
from keysieve.runtime.backends import Backend, Call, Prepared
from keysieve.runtime.checks import MAX_KEYS
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.symbols import Operand, Sizes, given
from keysieve.runtime.triton_kernels import strides, triton_launch, wide


class _Shape(NamedTuple):
    heads: int
    block_m: int
    keys: int
    dim: int
    dim_block: int
    block_size: int
    page_size: int
    one_page: bool
    unmasked_run: bool
    lse: bool
    native_fp8: bool


class BlockScorer:
    """A `Scorer`."""

    def __init__(self, call: Call, out: Operand, forcing: Forcing | None = None) -> None:
        self._call, self._out, self._forcing = call, out, forcing
        self.batch = PagedBatch(call.batch, call.cache.buffer.shape[1])
        self._launch = functools.cache(self._bind)

    def _plan(self, rows: int, rows_per_request: int, capacity: int) -> BlockPlan:
        call = self._call
        _, heads, dim = call.q.shape
        options = call.block_size, call.num_splits, call.reduce == "lse"
        return plan_blocks(call.gpu, rows, rows_per_request, heads, dim, capacity, *options)

    def _bind(self, plan: BlockPlan) -> Launch:
        call, cache, forcing, page_size = self._call, self._call.cache, self._forcing, self.batch.page_size
        shape = _Shape(
            heads=call.q.shape[1],
            block_m=plan.block_m,
            keys=plan.keys,
            dim=call.q.shape[2],
            dim_block=plan.dim_block,
            block_size=call.block_size,
            page_size=page_size,
            one_page=call.block_size % plan.keys == 0 and page_size % plan.keys == 0,
            unmasked_run=plan.block_m
            > 64,  # a second loop refills the pipeline, which only tiles bound by arithmetic repay
            lse=call.reduce == "lse",
            native_fp8=call.gpu.uses("FP8"),
        )
        selection = None
        if forcing is not None:
            selection = (forcing.lengths, forcing.chosen, *strides(forcing.chosen), call.k, forcing.local)
        arguments = {
            **self.batch.triton_arguments(),
            "q": call.q,
            "buffer": cache.buffer,
            "pages": wide(cache.buffer.shape[0]),
            "scale": call.scale * cache.scale,
            "out": self._out,
            "forced": 0 if forcing is None else forcing.first,
            "selection": selection,
            "SHAPE": shape,
            "LAYOUT": formats.named(cache.format).layout,
        }
        return triton_launch(
            call,
            "score",
            block_score_kernel,
            (given("tiles"), given("splits")),
            arguments,
            num_warps=plan.warps,
            num_stages=plan.stages,
            enable_fp_fusion=False,  # which products fuse could differ between tile shapes, and with it the bits
        )

    def step(self, sizes: Sizes, offset: int, count: int, **values: int) -> Step:
        batch = self.batch
        plan = self._plan(count, batch.rows_per_request(sizes), batch.capacity(sizes))
        tiles = count_tiles(
            batch.ragged, sizes.requests, offset, count, sizes.rows, self._call.q.shape[1], plan.block_m
        )
        launch = self._launch(plan._replace(splits=1))
        return launch.bind(offset=offset, count=count, tiles=tiles, splits=plan.splits, **values), launch, plan

    def variants(self) -> Iterable[Launch]:
        shapes = itertools.product((1 << bits for bits in range(10)), (1, MAX_KEYS))
        return {self._launch(self._plan(rows, rows, capacity)._replace(splits=1)) for rows, capacity in shapes}


def backend(prepare: Callable[[type[Scorer], Call], Prepared]) -> Backend:
    return Backend("portable", functools.partial(prepare, BlockScorer), index_tiles.declines)
