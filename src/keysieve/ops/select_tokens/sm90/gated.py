"""Selecting in scratch that does not grow with the capacity.

Each row has a line. If its live scores fit, they go there. If not, it is sampled, only the keys that pass the sample's
gate go there, and it is redone should that gate prove wrong.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from keysieve.ops.passes import passes, scratch_width
from keysieve.ops.select_tokens.matrix import FromMatrix, skip_up_to
from keysieve.ops.select_tokens.sm90 import plan as plans
from keysieve.ops.select_tokens.sm90.redo import redo_launch
from keysieve.ops.token_scores.inputs import Inputs
from keysieve.ops.token_scores.sm90.launch import HopperScorer
from keysieve.ops.token_scores.sm90.plan import SAMPLE_STRIDE
from keysieve.ops.topk.cuda.launch import Rows, Selector
from keysieve.ops.topk.cuda.plan import edges, longest_list, plan_listed
from keysieve.runtime.backends import Call
from keysieve.runtime.checks import MAX_KEYS
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.symbols import STEP, Operand, Sizes, given

_LINE = given("line", 4)


class MatrixOrGated:
    """A prepared `select_tokens` for Hopper, which gates when the score matrix would be too large."""

    def __init__(self, call: Call) -> None:
        self._call, self._matrix = call, FromMatrix(HopperScorer, True, call)
        self._scratch = scratch = Scratch(call.device)
        rank, room = plans.gate_rank(call.k), longest_list(call.k)
        start = scratch.take(torch.float32, given("floats")).address
        lines = Operand.contiguous(torch.float32, start, (STEP, _LINE))
        samples = Operand(torch.float32, start + 4 * plans.SAMPLES_AT, (STEP, given("samples")), lines.strides)
        strata, best = scratch.take(torch.int32, STEP, rank), scratch.take(torch.float32, STEP, rank)
        requests, lengths, to_redo = (scratch.take(torch.int32, STEP) for _ in range(3))
        self._inputs = inputs = Inputs(call, scratch, in_vectors=True)

        gates: dict[str, Any] = {
            "found": (requests, lengths),
            "best_samples": best,
            "best_strata": strata,
            "candidates": Operand.contiguous(torch.int64, start, (STEP, _LINE // 2)),
            "gate_rank": rank,
            "room": room,
            "longest_whole": _LINE,
        }
        self._sampler = HopperScorer(inputs, samples, mode="sample", skip_up_to=_LINE, **gates)
        self._gate_finder = Selector(call, Rows(samples, rank, (strata, None, best), lengths), stage="find gates")
        self._scorer = HopperScorer(inputs, None, mode="gated", skip_up_to=skip_up_to(call), **gates)
        rows = Rows.of(call, lines, inputs.batch.table, page_size=inputs.batch.page_size, requests=requests)
        self._selector = Selector(call, rows._replace(lengths=lengths, to_redo=to_redo, list_room=room))
        whole_lines = Operand.contiguous(torch.float32, start, (given("redone"), given("width", 4)))
        self._redo = redo_launch(inputs, rows._replace(scores=whole_lines, lengths=to_redo))

    def plan(self, sizes: Sizes) -> list[Step]:
        call, inputs = self._call, self._inputs
        rows, capacity = sizes.rows, inputs.batch.capacity(sizes)
        plan = plans.plan_gated(call.gpu, rows, capacity, call.k, inputs.row_bytes, call.scratch_bytes)
        if plan is None:
            return self._matrix.plan(sizes)
        line, width, samples = plan.line, scratch_width(capacity), capacity // SAMPLE_STRIDE
        steps = self._scratch.steps(step=plan.rows, floats=max(plan.rows * line, plan.redone * width))
        for offset, count in passes(rows, plan.rows):
            listed = plan_listed(call.gpu, count, line, call.k, call.hint is not None)
            hints = self._selector.hint_values(sizes.hint_lines, rows, offset, count)
            redo = self._redo.bind(offset=offset, count=count, capacity=capacity, redone=plan.redone, width=width)
            steps += [
                *inputs.steps(offset, count),
                self._sampler.step(sizes, offset, count, line=line),
                *self._gate_finder.steps(plans.AMONG_SAMPLES, offset, count, samples, line=line, samples=samples),
                self._scorer.step(sizes, offset, count, line=line),
                *self._selector.steps(listed, offset, count, capacity, line=line, **hints),
                (redo, self._redo, plan),
            ]
        return steps

    def variants(self) -> Iterable[Launch]:
        gpu, k, hinted = self._call.gpu, self._call.k, self._call.hint is not None
        lines = {
            max(line, plans.MIN_LINE)
            for line in edges(k, max(plans.MAX_LINE, MAX_KEYS // SAMPLE_STRIDE + plans.SAMPLES_AT))
        }
        listed = {plan_listed(gpu, *shape, k, hinted) for shape in itertools.product((1, MAX_KEYS), lines)}
        return [
            self._redo,  # the slowest to compile
            *self._matrix.variants(),
            *self._sampler.variants(),
            *self._gate_finder.variants([plans.AMONG_SAMPLES]),
            *self._scorer.variants(),
            *self._selector.variants(listed),
        ]
