"""The launches that dequantise a call's keys to a workspace, and attention that reads them from there."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from keysieve import formats
from keysieve.kernels.common import attention as common
from keysieve.kernels.common.attention import Lookup, source_fields
from keysieve.kernels.common.sources import Source, sources_of
from keysieve.kernels.sm90.attention_fwd import launch as attention
from keysieve.kernels.sm90.attention_fwd.dequant import plan as plans
from keysieve.kernels.sm90.attention_fwd.dequant.plan import PAGE_SIZE, Workspace
from keysieve.kernels.sm90.attention_fwd.launch import (
    NEEDS,
    HopperAttention,
    declines_sharing,
    entries_of,
)
from keysieve.kernels.sm90.attention_fwd.plan import ONLY_PROMPTS, WIDE, Entries, HopperPlan, Tiling, rows_at_once
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.params import WORD
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import COUNT, Operand, Sizes, evaluator, given

_CLEAR, _MARK, _COPY = range(3)

PARAMS = params.Struct(
    "DEQUANT",
    attention=common.PARAMS.as_field("Params"),  # its sources, its rows and `dequantized`
    marks=params.pointer("u32"),  # a bit for each run of slots
    keys_out=params.pointer("uint4"),
    relisted=params.matrix("int"),
    width=WORD,  # of the lists, end to end
    words=WORD,
    room=WORD,
    step=WORD,
)


@functools.cache
def dequant_kernel(entries: Entries, lookup: Lookup) -> CudaKernel:
    defines = attention.attention_defines(Tiling(entries, WIDE, 1, 1), lookup, torch.bfloat16, 1) | PARAMS.defines
    defines |= {"CTA_THREADS": plans.THREADS, "RUN": plans.run_of([lookup.page_size, lookup.extra_page_size])}
    defines |= {"MOST_WORDS": plans.MOST_WORDS, "TABLE_BYTES": plans.SHARED_BYTES}
    program = Program.of("kernels/sm90/attention_fwd/dequant/kernel.cu", "keysieve_dequant", defines)
    return CudaKernel(program, plans.THREADS, plans.SHARED_BYTES, pdl=True)


class Dequantizer:
    """Dequantises the keys that `sources` list, and writes their places to `relisted`, which may be the list itself.

    Attributes:
        fields: for a kernel that attends to the workspace.
    """

    def __init__(self, call: Call, scratch: Scratch, sources: Sequence[Source], relisted: Operand) -> None:
        self._call, self._sources, dim = call, sources, sources[0].dim
        self._slots = evaluator(sum(source.keys.shape[0] * source.page_size for source in sources))
        keys_out = scratch.take(torch.bfloat16, given("room") // PAGE_SIZE, PAGE_SIZE, dim)
        marks, dequantized = scratch.take(torch.int32, given("words")), scratch.take(torch.int32, 1)
        in_workspace = Source(formats.named("bf16"), keys_out, None, relisted, 1.0)
        self.fields: dict[str, Any] = {"sources": [source_fields(in_workspace)], "dequantized": dequantized}

        lists = {"sources": list(map(source_fields, sources)), "dequantized": dequantized, "rows": COUNT}
        fields = {"attention": lists | dict.fromkeys(("kv_heads", "head_blocks", "splits"), 1)}
        given_sizes = {name: given(name) for name in ("words", "room", "step")}
        slots = PARAMS.slots(
            fields
            | given_sizes
            | {"marks": marks, "keys_out": keys_out, "relisted": relisted, "width": relisted.shape[1]}
        )
        lookup = Lookup.of_slots(sources, flash_mla=any(source.lengths for source in sources))
        self.launch = Launch(call, "dequantise", dequant_kernel(entries_of(sources[0]), lookup), slots, [given("ctas")])

    @staticmethod
    def lookup(original: Lookup) -> Lookup:
        """Of a kernel that attends to the copy."""
        return original._replace(page_size=PAGE_SIZE, extra_page_size=0, integer="int")

    def plan(self, sizes: Sizes, worth: int, other_bytes: int) -> Workspace | None:
        run = plans.run_of([source.page_size for source in self._sources])
        return plans.plan_workspace(self._slots(sizes), run, self._sources[0].dim, worth, other_bytes)

    def steps(self, plan: Workspace, rows: int) -> list[Step]:
        bind = functools.partial(self.launch.bind, count=rows, **plan._asdict())
        ctas = self._call.gpu.multiprocessors
        return [
            (bind(step=step, ctas=1 if step == _CLEAR else ctas), self.launch, plan) for step in (_CLEAR, _MARK, _COPY)
        ]


def _declines(call: Call) -> str | None:
    if not entries_of(sources_of(call)[0]).layout or call.q.shape[1] < plans.LEAST_HEADS:
        return f"it takes FP8 latents, and at least {plans.LEAST_HEADS} heads"
    return declines_sharing(call)


class DequantizedAttention(HopperAttention):
    takes_every_size = False

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._scratch = Scratch(call.device)
        relisted = self._scratch.take(torch.int32, COUNT, self._listed_keys)
        self._dequantizer = dequantizer = Dequantizer(call, self._scratch, self._sources, relisted)
        dequantized, by_row = dequantizer.lookup(self._lookup), self._lookup._replace(remainder=True)
        flag = {"dequantized": dequantizer.fields["dequantized"]}
        self._from_workspace = functools.cache(
            lambda tiling: self._bind(tiling, 1, False, dequantized, more=dequantizer.fields)
        )
        self._in_place = functools.cache(lambda tiling: self._bind(tiling, 1, False, by_row, "attend in place", flag))

    def _both(self, rows: int) -> tuple[HopperPlan, HopperPlan] | None:
        both = self._plan(rows, 0, self._entries._replace(layout=None)), self._plan(rows, 0)
        return both if all(plan.splits == 1 for plan in both) else None

    def plan(self, sizes: Sizes) -> list[Step] | str:
        rows, entries = sizes.rows, sizes.rows * self._listed_keys
        if rows < plans.LEAST_ROWS:
            return ONLY_PROMPTS
        both, workspace = self._both(rows), self._dequantizer.plan(sizes, entries // plans.READS, 4 * entries)
        if not (both and workspace):
            return "it takes rows whose keys are not split, and lists and caches that fit in its scratch"
        (wide, packed), values = both, {"count": rows, **workspace._asdict()}
        at_once = rows_at_once(self._call.gpu, rows, ceil_div(self._heads, WIDE)) if wide.tiling.persistent else rows
        from_workspace = self._from_workspace(wide.tiling)
        return [
            *self._scratch.steps(**values),
            *self._dequantizer.steps(workspace, rows),
            (from_workspace.bind(offset=0, at_once=at_once, splits=1, **values), from_workspace, wide),
            self._remainder(self._in_place(packed.tiling), packed, rows),
        ]

    def variants(self) -> Iterable[Launch]:
        if (both := self._both(plans.LEAST_ROWS)) is None:
            return ()
        return self._dequantizer.launch, self._from_workspace(both[0].tiling), self._in_place(both[1].tiling)


BACKEND = Backend("sm90 dequantised", DequantizedAttention, _declines, NEEDS)
