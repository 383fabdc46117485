"""Selecting from a matrix of scores, a few rows at a time."""

from collections.abc import Iterable

import torch

from keysieve.kernels.common.passes import passes, rows_that_fit, scratch_width
from keysieve.kernels.common.token_scoring import Inputs, Scorer
from keysieve.kernels.topk.launch import Rows, Selector, take_marks
from keysieve.kernels.topk.plan import every_plan, mark_words, marks_long_rows, plan_topk
from keysieve.runtime.backends import Call, Prepared
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.symbols import STEP, Sizes, given


def rows_per_pass(rows: int, capacity: int, query_bytes: int, scratch_bytes: int) -> int:
    """Each row has scores, a quantised query, a request and a length."""
    return rows_that_fit(rows, 4 * scratch_width(capacity) + query_bytes + 8, capacity, scratch_bytes)


def skip_up_to(call: Call) -> int:
    """A row of at most k keys selects them all, so its scores are needed only as a result."""
    return int(call.k) if call.out.scores is None else 0


class FromMatrix(Prepared):
    """A prepared `select_tokens`, for any scorer."""

    def __init__(self, scorer: type[Scorer], call: Call, score_all: bool = False) -> None:
        self._call, self._scratch = call, Scratch(call.device)
        scores = self._scratch.take(torch.float32, STEP, given("width", 4))
        requests, lengths = (self._scratch.take(torch.int32, STEP) for _ in range(2))
        self.inputs = Inputs(call, self._scratch, scorer.in_vectors)
        self._scorer = scorer(
            self.inputs, scores, found=(requests, lengths), skip_up_to=0 if score_all else skip_up_to(call)
        )
        self.scores, self.lengths = scores, lengths
        batch = self.inputs.batch
        rows = Rows.of(call, scores, batch.table, page_size=batch.page_size, lengths=lengths, requests=requests)
        self._selector = Selector(call, rows._replace(marks=take_marks(self._scratch)))

    def plan(self, sizes: Sizes) -> list[Step]:
        call, inputs = self._call, self.inputs
        rows, capacity = sizes.rows, inputs.batch.capacity(sizes)
        (more_bytes, widths), width = self.more_scratch(capacity), scratch_width(capacity)
        marks = {"mark_words": mark_words(capacity) * marks_long_rows(call.gpu, 1, capacity)}
        step = rows_per_pass(
            rows, capacity, inputs.row_bytes + more_bytes + 4 * marks["mark_words"], call.scratch_bytes
        )
        steps = self._scratch.steps(step=step, width=width, **widths, **marks)
        for offset, count in passes(rows, step):
            steps += inputs.steps(offset, count)
            steps.append(self._scorer.step(sizes, offset, count, width=width))
            steps += self.select(sizes.hint_rows, rows, capacity, offset=offset, count=count, width=width, **marks)
            steps += self.more_steps(offset, count, widths | {"width": width})
        return steps

    def select(self, hint_rows: int, rows: int, capacity: int, **values: int) -> list[Step]:
        """From a pass's scores. `values` are its `offset` and `count`, the scores' `width` and `mark_words`."""
        selector, own = self._selector, self._selector.rows
        plan = plan_topk(self._call.gpu, values["count"], capacity, own.k, own.hint is not None)
        hints = selector.hint_values(hint_rows, rows, values["offset"], values["count"])
        return selector.steps(plan, capacity=capacity, **values, **hints)

    def more_scratch(self, capacity: int) -> tuple[int, dict[str, int]]:
        """What a subclass needs for each row: the bytes, and the values that its regions' shapes hold."""
        return 0, {}

    def more_steps(self, offset: int, count: int, widths: dict[str, int]) -> list[Step]:
        """What a subclass does with a pass's `scores`."""
        return []

    def variants(self) -> Iterable[Launch]:
        plans = every_plan(self._call.gpu, self._selector.rows.k, self._selector.rows.hint is not None)
        return [*self.inputs.launches, *self._scorer.variants(), *self._selector.variants(plans)]
