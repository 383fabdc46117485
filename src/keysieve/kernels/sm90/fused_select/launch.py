"""Selecting in scratch that does not grow with the capacity.

Each row has a buffer. If its live scores fit, they go there. If not, it is sampled, only the keys that pass a
threshold go there, and it falls back on a full selection should that threshold prove wrong.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from keysieve.formats.fp8_index import FP8_INDEX
from keysieve.kernels.common.passes import passes, scratch_width
from keysieve.kernels.common.token_scoring import Inputs
from keysieve.kernels.common.token_selection import skip_up_to
from keysieve.kernels.sm90.fused_select import plan as plans
from keysieve.kernels.sm90.fused_select.fallback import fallback_launch
from keysieve.kernels.sm90.token_scores.launch import NEEDS, HopperScorer, declines
from keysieve.kernels.sm90.token_scores.plan import HEADS, SAMPLE_STRIDE
from keysieve.kernels.topk.launch import Rows, Selector
from keysieve.kernels.topk.plan import edges, longest_list, plan_filtered
from keysieve.runtime.backends import Backend, Call, Prepared
from keysieve.runtime.checks import MAX_KEYS
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.symbols import STEP, Operand, Sizes, given

_BUFFER = given("buffer", 4)


def _declines(call: Call) -> str | None:
    """Other keys and heads have had no such kernel tuned."""
    if call.cache.format != FP8_INDEX.name or call.q.shape[1] not in HEADS:
        return f"it takes {' or '.join(map(str, HEADS))} heads on the format {FP8_INDEX.name}"
    return declines(call)


class FusedSelection(Prepared):
    takes_every_size = False
    least_rows_per_request = 1
    scorer_mode = "filtered"

    def __init__(self, call: Call) -> None:
        self._call = call
        self._scratch = scratch = Scratch(call.device)
        rank, room = plans.threshold_rank(call.k), longest_list(call.k)
        start = scratch.take(torch.float32, given("floats")).address
        buffers = Operand.contiguous(torch.float32, start, (STEP, _BUFFER))
        samples = Operand(torch.float32, start + 4 * plans.SAMPLES_AT, (STEP, given("samples")), buffers.strides)
        strata, best = scratch.take(torch.int32, STEP, rank), scratch.take(torch.float32, STEP, rank)
        requests, lengths, to_fallback = (scratch.take(torch.int32, STEP) for _ in range(3))
        self._inputs = inputs = Inputs(call, scratch, in_vectors=True)

        self._thresholds: dict[str, Any] = {
            "best_samples": best,
            "best_strata": strata,
            "candidates": Operand.contiguous(torch.int64, start, (STEP, _BUFFER // 2)),
            "threshold_rank": rank,
            "room": room,
            "longest_whole": _BUFFER,
        }
        self._thresholds |= self._more_fields()
        self._found = requests, lengths
        self._sampler = HopperScorer(
            inputs, samples, mode="sample", found=self._found, skip_up_to=_BUFFER, more=self._thresholds
        )
        self._threshold_finder = Selector(
            call, Rows(samples, rank, (strata, None, best), lengths), stage="find thresholds"
        )
        self._scorer = HopperScorer(
            inputs, None, mode=self.scorer_mode, found=self._found, skip_up_to=skip_up_to(call), more=self._thresholds
        )
        rows = Rows.of(call, buffers, inputs.batch.table, page_size=inputs.batch.page_size, requests=requests)
        self._selector = Selector(call, rows._replace(lengths=lengths, to_fallback=to_fallback, list_room=room))
        whole_rows = Operand.contiguous(torch.float32, start, (given("fallback_rows"), given("width", 4)))
        self._fallback = fallback_launch(inputs, rows._replace(scores=whole_rows, lengths=to_fallback))

    def _more_fields(self) -> dict[str, Operand]:
        """What a subclass gives all of the scorer's launches."""
        return {}

    def _passes(self, sizes: Sizes, capacity: int) -> plans.FusedPlan | str:
        call = self._call
        return plans.plan_fused(call.gpu, sizes.rows, capacity, call.k, self._inputs.row_bytes, call.scratch_bytes)

    def _filter(self, sizes: Sizes, offset: int, count: int, buffer: int) -> list[Step]:
        return [self._scorer.step(sizes, offset, count, buffer=buffer)]

    def plan(self, sizes: Sizes) -> list[Step] | str:
        call, inputs = self._call, self._inputs
        rows, capacity = sizes.rows, inputs.batch.capacity(sizes)
        plan = self._passes(sizes, capacity)
        if isinstance(plan, str):
            return plan
        buffer, width, samples = plan.buffer, scratch_width(capacity), capacity // SAMPLE_STRIDE
        steps = self._scratch.steps(step=plan.rows, floats=max(plan.rows * buffer, plan.fallback_rows * width))
        for offset, count in passes(rows, plan.rows):
            listed = plan_filtered(call.gpu, count, buffer, call.k, call.hint is not None)
            hints = self._selector.hint_values(sizes.hint_rows, rows, offset, count)
            fallback = self._fallback.bind(
                offset=offset, count=count, capacity=capacity, fallback_rows=plan.fallback_rows, width=width
            )
            steps += [
                *inputs.steps(offset, count),
                self._sampler.step(sizes, offset, count, buffer=buffer),
                *self._threshold_finder.steps(
                    plans.AMONG_SAMPLES, offset, count, samples, buffer=buffer, samples=samples
                ),
                *self._filter(sizes, offset, count, buffer),
                *self._selector.steps(listed, offset, count, capacity, buffer=buffer, **hints),
                (fallback, self._fallback, plan),
            ]
        return steps

    def variants(self) -> Iterable[Launch]:
        gpu, k, hinted = self._call.gpu, self._call.k, self._call.hint is not None
        buffers = {
            max(buffer, plans.MIN_BUFFER)
            for buffer in edges(k, max(plans.MAX_BUFFER, MAX_KEYS // SAMPLE_STRIDE + plans.SAMPLES_AT))
        }
        listed = {plan_filtered(gpu, *shape, k, hinted) for shape in itertools.product((1, MAX_KEYS), buffers)}
        return [
            self._fallback,  # the slowest to compile
            *self._sampler.variants(self.least_rows_per_request),
            *self._threshold_finder.variants([plans.AMONG_SAMPLES]),
            *self._scorer.variants(self.least_rows_per_request),
            *self._selector.variants(listed),
        ]


BACKEND = Backend("sm90 fused", FusedSelection, _declines, NEEDS)
