"""The launches for query groups: the union of their lists, attention to that, and then the rows that are left."""

import functools
from collections.abc import Iterable

import torch

from keysieve.kernels.common.attention import Lookup, source_fields
from keysieve.kernels.common.sources import Source, sources_of
from keysieve.kernels.portable.attention_fwd.operands import shape_of, target_arguments, tensors_of
from keysieve.kernels.sm90.attention_fwd.dequant.launch import Dequantizer
from keysieve.kernels.sm90.attention_fwd.dequant.plan import GROUPED_READS
from keysieve.kernels.sm90.attention_fwd.launch import (
    NEEDS,
    HopperAttention,
    declines_sharing,
    entries_of,
)
from keysieve.kernels.sm90.attention_fwd.plan import (
    GROUPS_PER_CTA,
    ONLY_PROMPTS,
    WIDE,
    Tiling,
    persistent_tiling,
    rows_at_once,
)
from keysieve.kernels.sm90.attention_fwd.query_groups import plan as plans
from keysieve.kernels.sm90.attention_fwd.query_groups.kv_kernel import attention_by_group_kernel
from keysieve.kernels.sm90.attention_fwd.query_groups.plan import Grouping
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.gpu import HOPPER_SHARED_BYTES
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.params import WORD
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import Operand, Sizes, given
from keysieve.runtime.triton_kernels import strided, triton_launch

_GROUPS, _STAGE = given("q_groups"), "attend by group"

PARAMS = params.Struct(
    "UNION",
    list=params.integers(2),
    lengths=params.integers(1),
    unions=params.matrix("int"),  # a row for each query group, padded with -1 to whole tiles
    masks=params.matrix("u32"),  # for each of those tiles and each of its masks, a bit for each key
    statuses=params.pointer("GroupStatus"),
    rows=WORD,
    k=WORD,
    slots=WORD,  # in the cache
)


@functools.cache
def union_kernel(grouping: Grouping, integer: str) -> CudaKernel:
    defines: dict[str, int | str] = {
        **PARAMS.defines,
        "INTEGER": integer,
        "Q_GROUP": grouping.size,
        "PER_THREAD": grouping.per_thread,
        "ROOM": grouping.room,
        "CELLS": grouping.cells,
        "CELL": f"u{8 * grouping.cell_bytes}",
        "MASKS": grouping.masks,
        "LATENT": grouping.latent,
        "THREADS": plans.THREADS,
        "CTAS_PER_SM": min(3, HOPPER_SHARED_BYTES // grouping.shared_bytes),
        "WORTH_PERCENT": plans.WORTH_PERCENT,
        "SHARED_BYTES": grouping.shared_bytes,
    }
    program = Program.of("kernels/sm90/attention_fwd/query_groups/index_union.cu", "keysieve_index_union", defines)
    return CudaKernel(program, plans.THREADS, grouping.shared_bytes, pdl=True)


def _declines(call: Call) -> str | None:
    source, *more = sources_of(call)
    if more:
        return "it takes one cache"
    return declines_sharing(call) or plans.declines(entries_of(source), call.q.shape[1] // source.kv_heads, source.k)


class GroupedAttention(HopperAttention):
    takes_every_size = False

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        (source,) = sources_of(call)
        self._grouping = grouping = plans.plan_groups(self._heads // self._kv_heads, source.k, self._entries.latent)
        self._scratch = scratch = Scratch(call.device)
        unions = scratch.take(torch.int32, _GROUPS, grouping.room)
        shared = {
            "masks": scratch.take(torch.int32, _GROUPS, grouping.mask_words),
            "statuses": scratch.take(torch.uint8, _GROUPS, plans.STATUS_BYTES),
        }
        lists = {"list": source.listed, "lengths": source.lengths, "unions": unions}
        sizes = {"rows": call.q.shape[0], "k": source.k, "slots": source.keys.shape[0] * source.page_size}
        kernel = union_kernel(grouping, self._lookup.integer)
        self._union = Launch(call, "index union", kernel, PARAMS.slots(lists | sizes | shared), [_GROUPS])

        lookup = self._lookup._replace(q_group=grouping.size)
        by_row = lookup._replace(remainder=True)
        self._by_row = functools.cache(lambda tiling: self._bind(tiling, 1, False, by_row, more=shared))

        self._dequantizer: Dequantizer | None = None
        sizes_of_unions = Operand(torch.int32, shared["statuses"].address, (_GROUPS,), (plans.STATUS_BYTES // 4,))
        source = source._replace(listed=unions, lengths=sizes_of_unions)
        if self._entries.latent:
            self._grouped = self._over_latents(source, lookup._replace(integer="int"), shared)
        else:
            self._grouped = self._over_kv_heads(source, shared["masks"])

    def _over_latents(self, unions: Source, lookup: Lookup, shared: dict[str, Operand]) -> Launch:
        fields = {"sources": [source_fields(unions._replace(lengths=None))]}
        if self._entries.layout:
            assert unions.listed is not None
            self._dequantizer = Dequantizer(self._call, self._scratch, [unions], unions.listed)
            fields, lookup = self._dequantizer.fields, self._dequantizer.lookup(lookup)
        wide = persistent_tiling(self._entries._replace(layout=None))
        return self._bind(wide, 1, False, lookup, _STAGE, fields | shared)

    def _over_kv_heads(self, unions: Source, masks: Operand) -> Launch:
        call, grouping = self._call, self._grouping
        assert unions.listed is not None
        arguments = dict(zip(("keys", "values"), tensors_of(unions), strict=True)) | {
            **target_arguments(self._reduction.targets(False)),
            "q": self._fields["q"],
            "unions": strided(unions.listed, 1),
            "masks": strided(masks, 1),
            "statuses": unions.lengths,
            "scale": call.scale,
            "SHAPE": shape_of(call.gpu, unions, self._heads, WIDE, plans.KV_KEYS),
            "PAGE_SIZE": unions.page_size,
            "Q_GROUP": grouping.size,
            "MASKS": grouping.masks,
        }
        grid = _GROUPS, self._kv_heads
        return triton_launch(call, _STAGE, attention_by_group_kernel, grid, arguments, num_stages=plans.KV_STAGES)

    def _narrow(self, rows: int) -> Tiling | None:
        plan = self._plan(rows, 0)
        return plan.tiling if plan.splits == 1 and self._grouping.takes(rows) else None

    def plan(self, sizes: Sizes) -> list[Step] | str:
        rows, grouping = sizes.rows, self._grouping
        if rows < plans.LEAST_ROWS:
            return ONLY_PROMPTS
        tiling, dequantizer = self._narrow(rows), self._dequantizer
        worth = rows * self._listed_keys // GROUPED_READS
        workspace = dequantizer and dequantizer.plan(sizes, worth, grouping.scratch_bytes(rows))
        if tiling is None or (dequantizer and not workspace):
            return "it takes rows whose keys are not split, and whose unions fit in its scratch"
        q_groups = ceil_div(rows, grouping.size)
        ctas = rows_at_once(self._call.gpu, max(q_groups, self._call.gpu.multiprocessors), 1, GROUPS_PER_CTA)
        values = {"q_groups": q_groups, **(workspace._asdict() if workspace else {})}
        return [
            *self._scratch.steps(**values),
            (self._union.bind(**values), self._union, grouping),
            *(dequantizer.steps(workspace, q_groups) if dequantizer and workspace else ()),
            (self._grouped.bind(offset=0, count=q_groups, at_once=ctas, splits=1, **values), self._grouped, None),
            self._remainder(self._by_row(tiling), self._plan(rows, 0), rows, **values),
        ]

    def variants(self) -> Iterable[Launch]:
        if (tiling := self._narrow(plans.LEAST_ROWS)) is None:
            return ()
        workspace = [self._dequantizer.launch] if self._dequantizer else []
        return {self._union, *workspace, self._grouped, self._by_row(tiling)}


BACKEND = Backend("sm90 query groups", GroupedAttention, _declines, NEEDS)
