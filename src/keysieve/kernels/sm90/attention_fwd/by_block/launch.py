"""The launches of block attention by block: for each pass, sort its picks, attend to them and reduce."""

import functools
from collections.abc import Iterable

import torch

from keysieve.batch.parameter import PagedBatch
from keysieve.kernels.common import attention as common
from keysieve.kernels.common.attention import Lookup
from keysieve.kernels.common.passes import passes
from keysieve.kernels.common.sources import sources_of
from keysieve.kernels.sm90.attention_fwd import launch as attention
from keysieve.kernels.sm90.attention_fwd.by_block import plan as plans
from keysieve.kernels.sm90.attention_fwd.by_block import sort
from keysieve.kernels.sm90.attention_fwd.by_block.plan import BINS_AT_ONCE, PICKS_AT_ONCE, REDUCE_THREADS, Shape
from keysieve.kernels.sm90.attention_fwd.launch import NEEDS, HopperAttention, declines_sharing
from keysieve.kernels.sm90.attention_fwd.plan import ATOM_DIMS, Entries, Tiling
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.sizes import power_of_two_above
from keysieve.runtime.symbols import COUNT, OFFSET, STEP, Sizes, evaluator
from keysieve.runtime.triton_kernels import triton_launch, wide

PARAMS = params.Struct(
    "PASS",
    attention=common.PARAMS.as_field("Params"),
    ordered=params.pointer("const Pick"),
    live_picks=params.pointer("const int"),
    acc=params.pointer("uint4"),
    states=params.pointer("float2"),  # [picks, group]: the maximum of S, and the sum of P
    units=params.pointer("float"),  # [picks, group]
    value_scale=params.DOUBLE,
)


@functools.cache
def pass_kernels(shape: Shape, dtype: torch.dtype) -> tuple[CudaKernel, CudaKernel]:
    """To attend, and to reduce."""
    tiling = Tiling(Entries(shape.dim // ATOM_DIMS, shape.value_dim // ATOM_DIMS), 8, 1, 1)
    lookup = Lookup("blocks", shape.per_page * shape.block_size, block_size=shape.block_size)
    defines = attention.attention_defines(tiling, lookup, dtype, 1) | PARAMS.defines
    defines |= {"WARPGROUPS": plans.WARPGROUPS, "HALF_SUMS": shape.half_sums, "FP8_CACHE": shape.fp8_cache}
    defines |= {"GROUP": shape.group, "KV_HEADS": shape.kv_heads, "K": shape.k, "PICK_ROWS": shape.pick_rows}
    defines |= {
        "PICKS_AT_ONCE": PICKS_AT_ONCE,
        "PASS_SHARED_BYTES": shape.shared_bytes,
        "REDUCE_THREADS": REDUCE_THREADS,
    }
    attend = Program.of("kernels/sm90/attention_fwd/by_block/attend.cu", "keysieve_attention_by_block", defines)
    reduce = Program.of("kernels/sm90/attention_fwd/by_block/reduce.cu", "keysieve_reduce_picks", defines)
    return CudaKernel(attend, 128 * plans.WARPGROUPS, shape.shared_bytes, pdl=True), CudaKernel(
        reduce, REDUCE_THREADS, 0, pdl=True
    )


def _declines(call: Call) -> str | None:
    if call.blocks is None or call.tail is not None or call.num_splits is not None:
        return "it takes a list of blocks, with neither tail nor num_splits"
    (source,) = sources_of(call)
    sizes = call.q.shape[1] // source.kv_heads, source.k, call.block_size, source.page_size
    return declines_sharing(call, ("bf16", "fp16", "e4m3")) or plans.declines(*sizes, (source.dim, source.value_dim))


class ByBlock(HopperAttention):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.takes_every_size = False
        (source,), (_, heads, dim), cache = self._sources, call.q.shape, call.cache
        group, k, per_page = heads // source.kv_heads, source.k, source.page_size // call.block_size
        sides = call.block_size, per_page, dim, source.value_dim
        # fp16 keeps three bits more than P and the output then do.
        half_sums = call.q.dtype == call.out.out.dtype == torch.bfloat16
        kinds = half_sums, source.format.takes_scale
        self._shape = shape = Shape(source.kv_heads, group, power_of_two_above(group), k, *sides, *kinds)
        bins, row_picks = cache.k.shape[0] * (per_page * shape.kv_heads), k * shape.kv_heads
        self._bins, self._scratch = evaluator(bins), Scratch(call.device)
        take, launch = self._scratch.take, functools.partial(triton_launch, call, "sort")
        counts, words = take(torch.int32, bins + 1, plans.COUNT_WORDS), (bins + 1) * plans.COUNT_WORDS
        listed, ordered = (take(torch.int32, STEP, 3 * row_picks) for _ in range(2))
        partials = {"states": take(torch.float32, STEP, k, heads, 2), "units": take(torch.float32, STEP, k, heads)}
        partials["acc"] = take(torch.int32, STEP, k, heads, 4 * shape.head_vectors)

        picks, of_bins = COUNT * row_picks, {"counts": counts, "WIDTH": BINS_AT_ONCE}
        of_picks = {"listed": listed, "picks": picks, "counts": counts, "WIDTH": PICKS_AT_ONCE}
        counting = PagedBatch(call.batch, source.page_size).triton_arguments() | of_picks
        counting |= {"blocks": call.blocks, "pages": wide(cache.k.shape[0]), "offset": OFFSET}
        counting |= {"states": partials["states"], "SHAPE": shape}
        by_picks = [picks.ceil_div(PICKS_AT_ONCE)]

        fields = {name: self._fields[name] for name in ("q", "sources", "offset", "rows")}
        fields |= {"scale": self._fields["scale"] * source.key_scale, **self._reduction.targets(False)._asdict()}
        fields = {"attention": fields, "value_scale": source.value_scale}
        slots = PARAMS.slots(fields | partials | {"ordered": ordered, "live_picks": counts.skip(bins)})
        attend, reduce = pass_kernels(shape, call.q.dtype)
        self._attend = Launch(call, "attend", attend, slots, [plans.CTAS_PER_SM * call.gpu.multiprocessors])
        self._each_pass = [
            launch(sort.sort_clear_kernel, [words.ceil_div(BINS_AT_ONCE)], of_bins | {"words": words}),
            launch(sort.sort_count_kernel, by_picks, counting, num_warps=8),
            launch(sort.sort_offsets_kernel, [bins.ceil_div(BINS_AT_ONCE)], of_bins | {"bins": bins}),
            launch(sort.sort_scatter_kernel, by_picks, of_picks | {"ordered": ordered}, num_warps=8),
            self._attend,
            Launch(call, "reduce", reduce, slots, [(COUNT * (heads * shape.head_vectors)).ceil_div(REDUCE_THREADS)]),
        ]

    def plan(self, sizes: Sizes) -> list[Step] | str:
        plan = plans.plan_by_block(self._shape, sizes.rows, sizes.requests, self._bins(sizes))
        if isinstance(plan, str):
            return plan
        steps = self._scratch.steps(step=plan.step)
        for offset, count in passes(sizes.rows, plan.step):
            values = {"step": plan.step, "offset": offset, "count": count}
            steps += [(one.bind(**values), one, plan if one is self._attend else None) for one in self._each_pass]
        return steps

    def variants(self) -> Iterable[Launch]:
        return self._each_pass


BACKEND = Backend("sm90 by block", ByBlock, _declines, NEEDS)
