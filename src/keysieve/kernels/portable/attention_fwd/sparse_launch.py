"""Binding the Triton kernel for lists of slots to one signature's operands."""

import functools
from collections.abc import Iterable
from typing import Any

from keysieve.kernels.common.sources import Source, sources_of
from keysieve.kernels.common.splits import Reduction
from keysieve.kernels.portable.attention_fwd.operands import shape_of, target_arguments, tensors_of
from keysieve.kernels.portable.attention_fwd.sparse_kernel import sparse_attention_kernel
from keysieve.kernels.portable.attention_fwd.sparse_plan import AttentionPlan, plan_attention
from keysieve.runtime.backends import Backend, Call, Prepared
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import COUNT, OFFSET, Sizes, given
from keysieve.runtime.triton_kernels import strides, triton_launch, wide

_SOURCE_ARGUMENTS = ("keys", "values", "lists", "PAGE_SIZE")
_EXTRA_ARGUMENTS = ("extra_keys", "extra_values", "extra_lists", "EXTRA_PAGE_SIZE")


def _source_arguments(source: Source) -> tuple[Any, ...]:
    assert source.listed is not None
    slot_count = wide(source.keys.shape[0] * source.page_size)
    lists = (source.listed.skip(OFFSET), *strides(source.listed), source.k, slot_count)
    return *tensors_of(source), lists, source.page_size


class PortableSparse(Prepared):
    """A prepared `sparse_attention` over a `KVCache`."""

    def __init__(self, call: Call) -> None:
        self._call, self._sources = call, sources_of(call)
        self._reduction = Reduction(call, call.out.out)
        self._launch = functools.cache(self._bind)

    def _plan(self, rows: int) -> AttentionPlan:
        call, first = self._call, self._sources[0]
        widths = tuple(source.k for source in self._sources)
        shape = (rows, call.q.shape[1], first.kv_heads, max(first.dim, first.value_dim))
        return plan_attention(call.gpu, *shape, widths, call.num_splits, call.batch_invariant)

    def _bind(self, in_parts: bool) -> Launch:
        call, (first, *extra), plan = self._call, self._sources, self._plan(1)  # its tile does not depend on the rows
        shape = shape_of(call.gpu, first, call.q.shape[1], plan.head_block, plan.keys)
        arguments = {
            **dict(zip(_SOURCE_ARGUMENTS, _source_arguments(first), strict=True)),
            **dict(zip(_EXTRA_ARGUMENTS, _source_arguments(extra[0]) if extra else [None] * 4, strict=True)),
            **target_arguments(self._reduction.targets(in_parts)),
            "q": call.q.skip(OFFSET),
            "scale": call.scale,
            "steps": given("steps"),
            "SHAPE": shape,
        }
        grid = (COUNT * (shape.kv_heads * ceil_div(shape.group, plan.head_block)), given("splits"))
        notes = None if in_parts else {"reduce": "none needed"}
        return triton_launch(
            call,
            "attend",
            sparse_attention_kernel,
            grid,
            arguments,
            notes=notes,
            num_warps=plan.warps,
            num_stages=plan.stages,
        )

    def plan(self, sizes: Sizes) -> list[Step]:
        plan = self._plan(sizes.rows)
        each_pass = [
            {"offset": offset, "count": count, "splits": plan.splits, "steps": plan.steps}
            for offset, count in self._reduction.passes(sizes.rows, plan.splits)
        ]
        return self._reduction.steps(self._launch(plan.splits > 1), plan, plan.splits, each_pass)

    def variants(self) -> Iterable[Launch]:
        splits = {self._plan(rows).splits for rows in range(1, 2 * self._call.gpu.multiprocessors + 2)}
        return {self._launch(count > 1) for count in splits} | self._reduction.variants(splits)


BACKEND = Backend("portable", PortableSparse)
