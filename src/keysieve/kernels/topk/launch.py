"""kernel.cu's parameters, and binding it to one signature's operands."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from keysieve.kernels.topk import plan as plans
from keysieve.kernels.topk.plan import TopkPlan
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call, Prepared
from keysieve.runtime.checks import MAX_K, MAX_KEYS, MAX_SLOTS
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.gpu import Needs
from keysieve.runtime.launch import Launch, Step, Target
from keysieve.runtime.memory import Scratch
from keysieve.runtime.params import WORD
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import COUNT, OFFSET, STEP, Int, Operand, Sizes, given

POSITION_BITS = MAX_KEYS.bit_length() - 1
_MAX_CTAS_PER_SM = 16
_FORMATS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_PER_ROW = params.Field("PerRow", 3, lambda one: params.words(one.address, *one.byte_strides, one.dtype == torch.int64))

PARAMS = params.Struct(
    "TOPK",
    scores=params.matrix("const Bits"),
    table=params.matrix("const PageId"),
    hint=params.matrix("const int"),
    positions=params.matrix("int"),
    slots=params.matrix("int"),
    selected_scores=params.matrix("Bits"),
    lengths=_PER_ROW,
    starts=_PER_ROW,
    requests=_PER_ROW,
    hint_shifts=_PER_ROW,
    to_fallback=params.pointer("int"),  # written after a filtering scorer
    marks=params.matrix("u32"),
    marked_floor=WORD,
    segments=WORD,  # the CTAs that mark a row
    list_room=WORD,
    longest_whole=WORD,
    outlier_floor=WORD,
    outlier_divisor=WORD,
    rows=WORD,
    width=WORD,
    k=WORD,
    capacity=WORD,  # the most keys that a row may have
    table_rows=WORD,  # 0 without a table
    page_size=WORD,
    last_page=WORD,
    page_multiplier=WORD,  # see `page_divider`
    page_shift=WORD,
    hint_rows=WORD,
    hint_shift=WORD,
    rows_per_hint=WORD,  # 0 if `requests` names the hint's row
    offsets=_PER_ROW,  # added to the positions
    release_early=WORD,  # whether the next kernel's CTAs may start with this one's
)


class TopkVariant(NamedTuple):
    """What a call's tensors fix at compile time. `outputs` says which of positions, slots and scores it writes."""

    dtype: torch.dtype = torch.float32
    outputs: tuple[bool, ...] = (True, True, False)
    wide_table: bool = False
    plain_rows: bool = True
    offsets: bool = False
    release_when_selected: bool = False


def topk_defines(plan: TopkPlan, variant: TopkVariant, share: str, shared_offset: int = 0) -> dict[str, int | str]:
    """`share` says which rows the launch takes."""
    return {
        **PARAMS.defines,
        **dict(zip(("POSITIONS", "SLOTS", "SCORES"), variant.outputs, strict=True)),
        "FORMAT": _FORMATS[variant.dtype],
        "THREADS": plan.threads,
        "CLUSTER": plan.cluster,
        "SHARE": share,
        "LIST": plan.survivors,
        "SAMPLE": plan.sample_vectors,
        "GUESS": plan.guess,
        "PLAIN_ROWS": variant.plain_rows,
        "OFFSETS": variant.offsets,
        "HINTED": plan.hinted,
        "HINT_FROM_LENGTH_PER_K": plans.HINT_FROM_LENGTH_PER_K,
        "ROOM_PER_SAMPLE": plans.ROOM_PER_SAMPLE,
        "POSITION_BITS": POSITION_BITS,
        "EVICT_FIRST": plan.evict_first,
        "PDL": plan.pdl,
        "RELEASE_WHEN_SELECTED": variant.release_when_selected and plan.pdl and share == "all",
        "PAGE_ID": "i64" if variant.wide_table else "int",
        "SELECTOR_BYTES": plan.fixed_shared_bytes,
        "SELECTOR_AT": shared_offset,
    }


@functools.cache
def topk_kernel(plan: TopkPlan, variant: TopkVariant, share: str = "all") -> CudaKernel:
    occupancy = {"CTAS_PER_SM": min(_MAX_CTAS_PER_SM, plan.threads_per_sm // plan.threads)}
    program = Program.of("kernels/topk/kernel.cu", "keysieve_topk", topk_defines(plan, variant, share) | occupancy)
    return CudaKernel(program, plan.threads, plan.shared_bytes(MAX_K), plan.cluster, plan.pdl)


def page_divider(page_size: int) -> tuple[int, int]:
    """(m, s) such that `position // page_size == position * m >> POSITION_BITS + s` for every position."""
    page_size = min(page_size, MAX_KEYS)
    shift = (page_size - 1).bit_length()
    return ceil_div(1 << (POSITION_BITS + shift), page_size), shift


class Rows(NamedTuple):
    """What a launch selects from and writes, for its `COUNT` rows. Matrices are dense along their last axes.

    With `to_fallback`, rows longer than the scores' width come as the lists of filtered.cuh, with `list_room` entries.
    Without `marks`, which `take_marks` gives, no plan's rows are marked.
    """

    scores: Operand
    k: int
    out: tuple[Operand | None, ...]
    lengths: Operand | None = None
    starts: Operand | None = None
    table: Operand | None = None
    page_size: int = 1
    requests: Operand | None = None
    hint: Operand | None = None
    hint_shifts: Operand | None = None
    hint_shift: int = 0
    to_fallback: Operand | None = None
    list_room: int = 0
    marks: Operand | None = None
    offsets: Operand | None = None
    release_when_selected: bool = False  # as SGLang's kernels do, in place of the plan's early release

    @classmethod
    def of(cls, call: Call, scores: Operand, table: Operand | None, **others: Any) -> "Rows":
        """For a call with the parameters of `topk`'s outputs and hints, from its row `OFFSET`."""
        dense, shifts = call.copies.dense, call.hint_shifts
        outputs = (call.out.positions, call.out.slots, call.out.scores)
        return cls(
            scores,
            call.k,
            tuple(None if output is None else dense(output).skip(OFFSET) for output in outputs),
            table=dense(table),
            hint=None if call.hint is None else dense(call.hint, torch.int32).skip(given("first_hint")),
            hint_shifts=None if shifts is None else shifts.skip(OFFSET),
            hint_shift=call.hint_shift,
            **others,
        )

    @property
    def variant(self) -> TopkVariant:
        narrow = all(one is None or one.dtype == torch.int32 for one in (self.lengths, self.requests))
        wide_table = self.table is not None and self.table.dtype == torch.int64
        outputs = tuple(output is not None for output in self.out)
        return TopkVariant(
            self.scores.dtype,
            outputs,
            wide_table,
            narrow and self.starts is None,
            self.offsets is not None,
            self.release_when_selected,
        )

    def fields(self, hinted: bool) -> dict[str, Any]:
        """For `PARAMS`."""
        multiplier, shift = page_divider(self.page_size)
        fields = {
            **dict(zip(("positions", "slots", "selected_scores"), self.out, strict=True)),
            "scores": self.scores,
            "table": self.table,
            "lengths": self.lengths,
            "starts": self.starts,
            "requests": self.requests,
            "offsets": self.offsets,
            "rows": COUNT,
            "width": self.scores.shape[1],
            "k": self.k,
            "capacity": given("capacity"),
            "table_rows": 0 if self.table is None else self.table.shape[0],
            "page_size": self.page_size,
            "last_page": MAX_SLOTS // self.page_size - 1,
            "page_multiplier": multiplier,
            "page_shift": shift,
        }
        if self.to_fallback is not None:
            fields.update(
                to_fallback=self.to_fallback, list_room=self.list_room, longest_whole=fields["width"], width=MAX_KEYS
            )
        if hinted and self.hint is not None:
            fields.update(hint=self.hint, hint_shifts=self.hint_shifts, hint_shift=self.hint_shift % (1 << 32))
            fields.update(hint_rows=given("hint_rows"), rows_per_hint=given("rows_per_hint"))
        return fields


def take_marks(scratch: Scratch) -> Operand:
    """It has `mark_words` for each of `STEP` rows."""
    return scratch.take(torch.int32, STEP, given("mark_words", 4))


class Selector:
    """The kernel, bound to `rows`."""

    def __init__(self, target: Target, rows: Rows, stage: str = "select") -> None:
        self._target, self._stage, self.rows = target, stage, rows
        self._launches = functools.cache(self._bind)

    def _bind(self, plan: TopkPlan) -> tuple[Launch, ...]:
        rows, outliers, fields = self.rows, plan.outliers, self.rows.fields(plan.hinted)
        main = "filtered" if rows.to_fallback is not None else "all" if outliers is None else "others"
        fields["release_early"] = plan.release_early
        parts: list[tuple[TopkPlan, str, Int]] = [(plan, main, COUNT * plan.cluster)]
        if outliers is not None:
            fields.update(outlier_floor=outliers.floor, outlier_divisor=outliers.divisor)
            parts.append((outliers.plan, "outliers", outliers.clusters * outliers.plan.cluster))
        if plan.marked_floor and rows.marks is not None:
            fields.update(marks=rows.marks, marked_floor=plan.marked_floor, segments=given("segments"))
            parts = [(plan, "marking", COUNT * given("segments")), (plan, "marked", COUNT)]
        slots = PARAMS.slots(fields)
        return tuple(
            Launch(
                self._target,
                "mark" if share == "marking" else self._stage,
                topk_kernel(one, rows.variant, share),
                slots,
                [ctas],
                one.shared_bytes(rows.k),
            )
            for one, share, ctas in parts
        )

    def steps(self, plan: TopkPlan, offset: int, count: int, capacity: int, **values: int) -> list[Step]:
        """`values` are those that the operands need."""
        values["segments"] = max(1, min(self._target.gpu.multiprocessors // count, ceil_div(capacity, plan.tile)))
        return [
            (launch.bind(offset=offset, count=count, capacity=capacity, **values), launch, plan)
            for launch in self._launches(plan)
        ]

    def hint_values(self, hint_rows: int, rows: int, offset: int, count: int) -> dict[str, int]:
        """For `steps`, where the call has `rows` rows and its hint has `hint_rows`."""
        if self.rows.hint is None:
            return {}
        if hint_rows == rows:
            return {"first_hint": offset, "hint_rows": count, "rows_per_hint": 1}
        by_request = self.rows.requests is not None
        return {
            "first_hint": 0,
            "hint_rows": hint_rows,
            "rows_per_hint": 0 if by_request else ceil_div(rows, hint_rows or 1),
        }

    def variants(self, plans: Iterable[TopkPlan]) -> Iterator[Launch]:
        for plan in plans:
            yield from self._launches(plan)


def _declines_without_clusters(call: Call) -> str | None:
    return None if call.gpu.uses("clusters") else f"its clusters have not been tested on {call.gpu.arch}"


class _Topk(Prepared):
    def __init__(self, call: Call) -> None:
        per_row = {"lengths": call.lengths, "starts": call.starts, "requests": call.requests}
        per_row["offsets"] = getattr(call, "offsets", None)
        per_row["release_when_selected"] = not getattr(call, "release_early", True)
        rows = Rows.of(call, call.copies.dense(call.scores), call.page_table, page_size=call.page_size, **per_row)
        self._call, self._scratch = call, Scratch(call.device)
        self._selector = Selector(call, rows._replace(marks=take_marks(self._scratch)))

    def plan(self, sizes: Sizes) -> Sequence[Step]:
        call, rows, capacity = self._call, sizes.rows, sizes.width
        if call.page_table is not None:
            capacity = min(capacity, sizes.columns * call.page_size if sizes.requests else 0)
        plan = plans.plan_topk(call.gpu, rows, capacity, call.k, call.hint is not None)
        if plan.outliers is None and self._selector.rows.release_when_selected:  # the outliers' kernel never does
            plan = plan._replace(release_early=False)
        hints = self._selector.hint_values(sizes.hint_rows, rows, 0, rows)
        marks = {"mark_words": plans.mark_words(capacity)}
        steps = self._scratch.steps(step=rows, **marks) if plan.marked_floor else []
        return steps + self._selector.steps(plan, 0, rows, capacity, **hints, **marks)

    def variants(self) -> Iterable[Launch]:
        return self._selector.variants(plans.every_plan(self._call.gpu, self._call.k, self._call.hint is not None))


# The same kernel. Its plans add clusters and PDL where the GPU uses those.
BACKENDS = [Backend("sm90", _Topk, _declines_without_clusters, Needs(("clusters", "PDL"))), Backend("portable", _Topk)]
