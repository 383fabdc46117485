"""What a block scorer takes and offers, and `block_scores` and `select_blocks` on any of them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch

from keysieve.batch import parameter as batches
from keysieve.kernels.common.passes import passes, rows_that_fit, scratch_width
from keysieve.kernels.topk.launch import Rows, Selector
from keysieve.kernels.topk.plan import every_plan, plan_topk
from keysieve.runtime import checks
from keysieve.runtime.backends import Call, Prepared
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import OFFSET, STEP, Operand, Sizes, given


class Forcing(NamedTuple):
    """The kernel writes the last `local` columns of `chosen` [rows × heads, k], and its `lengths` for top-k."""

    first: int
    local: int
    lengths: Operand
    chosen: Operand


class Scorer(Protocol):
    """A back end's kernel, which scores a pass's rows into `out` [those rows × heads, blocks]."""

    batch: batches.PagedBatch

    def __init__(self, call: Call, out: Operand, forcing: Forcing | None = None) -> None: ...

    def step(self, sizes: Sizes, offset: int, count: int, **values: int) -> Step:
        """`values` are those that the operands need."""

    def variants(self) -> Iterable[Launch]: ...


class ScoreBlocks(Prepared):
    def __init__(self, scorer: type[Scorer], call: Call) -> None:
        self._scorer = scorer(call, call.copies.contiguous(call.out).as_matrix())

    def plan(self, sizes: Sizes) -> Sequence[Step]:
        return [self._scorer.step(sizes, 0, sizes.rows)] if sizes.blocks else []

    def variants(self) -> Iterable[Launch]:
        return self._scorer.variants()


def rows_per_pass(rows: int, heads: int, capacity: int, block_size: int, scratch_bytes: int) -> int:
    """Each of a row's heads has scores and a length."""
    head_bytes = 4 * (scratch_width(ceil_div(capacity, block_size)) + 1)
    return rows_that_fit(rows, heads * head_bytes, capacity, scratch_bytes)


class SelectBlocks(Prepared):
    """The scorer writes the local blocks, and top-k selects the others for each head of each row."""

    def __init__(self, scorer: type[Scorer], call: Call) -> None:
        self._call, self._scratch, self._heads = call, Scratch(call.device), call.q.shape[1]
        scores = self._scratch.take(torch.float32, STEP * self._heads, given("width", 4))
        lengths = self._scratch.take(torch.int32, STEP * self._heads)
        chosen = call.copies.contiguous(call.out).skip(OFFSET).as_matrix()
        self._scorer = scorer(call, scores, Forcing(call.first, call.local, lengths, chosen))
        self._ranked = call.k - call.local
        self._selector = Selector(call, Rows(scores, self._ranked, (chosen, None, None), lengths))

    def plan(self, sizes: Sizes) -> list[Step]:
        call, capacity = self._call, self._scorer.batch.capacity(sizes)
        step = rows_per_pass(sizes.rows, self._heads, capacity, call.block_size, call.scratch_bytes)
        width = scratch_width(ceil_div(capacity, call.block_size))
        steps = self._scratch.steps(step=step, width=width)
        for offset, count in passes(sizes.rows, step):
            steps.append(self._scorer.step(sizes, offset, count, width=width))
            if self._ranked:
                plan = plan_topk(call.gpu, count * self._heads, width, self._ranked)
                steps += self._selector.steps(plan, offset, count * self._heads, width, width=width)
        return steps

    def variants(self) -> Iterable[Launch]:
        widest = scratch_width(ceil_div(checks.MAX_KEYS, self._call.block_size))
        plans = every_plan(self._call.gpu, self._ranked, False, widest) if self._ranked else ()
        return [*self._scorer.variants(), *self._selector.variants(plans)]
