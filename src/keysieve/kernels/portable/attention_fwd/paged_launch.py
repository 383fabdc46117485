"""Binding the Triton kernel for block and paged attention to one signature's operands."""

import functools
import itertools
from collections.abc import Iterable

from keysieve.batch.device import count_tiles
from keysieve.batch.parameter import PagedBatch
from keysieve.kernels.common.sources import Reach, sources_of
from keysieve.kernels.common.splits import Reduction
from keysieve.kernels.portable.attention_fwd.operands import shape_of, target_arguments, tensors_of
from keysieve.kernels.portable.attention_fwd.paged_kernel import paged_attention_kernel
from keysieve.kernels.portable.attention_fwd.paged_plan import MAX_BLOCK_M, PagedPlan, plan_paged
from keysieve.runtime.backends import Backend, Call, Prepared
from keysieve.runtime.checks import MAX_KEYS
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.symbols import Sizes, Value, given
from keysieve.runtime.triton_kernels import triton_launch, wide


class PortablePaged(Prepared):
    """A prepared `block_attention` or `paged_attention` over a `KVCache`."""

    def __init__(self, call: Call) -> None:
        (self._source,) = sources_of(call)
        self._call, self._reach = call, Reach.of(call)
        self.batch = PagedBatch(call.batch, self._source.page_size)
        self._reduction = Reduction(call, call.out.out)
        self._launch = functools.cache(self._bind)

    def _plan(self, rows: int, rows_per_request: int, capacity: int) -> PagedPlan:
        call, source = self._call, self._source
        shape = (rows, rows_per_request, call.q.shape[1], source.kv_heads, (source.dim, source.value_dim), capacity)
        return plan_paged(call.gpu, *shape, source.page_size, self._reach, call.num_splits, call.batch_invariant)

    def _bind(self, plan: PagedPlan) -> Launch:
        call, source, reach, in_parts = self._call, self._source, self._reach, plan.splits > 1
        keys, values = tensors_of(source)
        arguments = {
            **self.batch.triton_arguments(),
            **target_arguments(self._reduction.targets(in_parts)),
            "q": call.q,
            "keys": keys,
            "values": values,
            "pages": wide(source.keys.shape[0]),
            "blocks": call.blocks,
            "k": reach.k,
            "window": Value(str(reach.window)),  # any window takes the same kernel
            "scale": call.scale,
            "SHAPE": shape_of(call.gpu, source, call.q.shape[1], plan.block_m, plan.keys),
            "WIDTH": plan.width,
            "PAGE_SIZE": source.page_size,
            "ONE_PAGE": plan.one_page,
            "BLOCK_SIZE": reach.block_size,
            "END_TO_END": plan.end_to_end,
            "TAIL_BACK": reach.tail_back,
        }
        return triton_launch(
            call,
            "attend",
            paged_attention_kernel,
            (given("tiles") * source.kv_heads, given("splits")),
            arguments,
            notes=None if in_parts else {"reduce": "none needed"},
            num_warps=plan.warps,
            num_stages=plan.stages,
        )

    def _launch_for(self, plan: PagedPlan) -> Launch:
        return self._launch(plan._replace(splits=min(plan.splits, 2)))

    def plan(self, sizes: Sizes) -> list[Step]:
        rows, batch, each_pass = sizes.rows, self.batch, []
        plan = self._plan(rows, batch.rows_per_request(sizes), batch.capacity(sizes))
        for offset, count in self._reduction.passes(rows, plan.splits):
            tiles = count_tiles(batch.ragged, sizes.requests, offset, count, rows, plan.width, plan.block_m)
            each_pass.append({"offset": offset, "count": count, "tiles": tiles, "splits": plan.splits})
        return self._reduction.steps(self._launch_for(plan), plan, plan.splits, each_pass)

    def variants(self) -> Iterable[Launch]:
        shapes = itertools.product(range(1, MAX_BLOCK_M + 1), (1, MAX_KEYS), (1, MAX_KEYS))
        found = {self._plan(each * requests, each, capacity) for each, requests, capacity in shapes}
        most = max(plan.splits for plan in found)
        return set(map(self._launch_for, found)) | self._reduction.variants(range(most + 1))


BACKEND = Backend("portable", PortablePaged)
