"""The backward pass over a grouped-query cache's blocks or ranges, where many rows share a run of keys."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve.batch.find import found_rows
from keysieve.kernels.common.attended import InBlocks, InRange
from keysieve.kernels.common.attention_bwd import Backward, Pass, Work
from keysieve.kernels.common.passes import slices
from keysieve.kernels.common.sources import Reach
from keysieve.kernels.portable.attention_bwd import block_kernels as kernels
from keysieve.kernels.portable.attention_bwd import block_plan as plan
from keysieve.kernels.portable.attention_bwd import sparse
from keysieve.kernels.portable.attention_bwd.block_schedule import Items, Sorter
from keysieve.kernels.portable.attention_bwd.partials import add_partials
from keysieve.kernels.portable.attention_bwd.sparse_launch import gathered
from keysieve.runtime import device as devices
from keysieve.runtime.backends import Backend, Call, FixedLaunches, HostFunction
from keysieve.runtime.gpu import Gpu
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Arguments, Array, Group, Leaf, Option, Pages
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.triton_kernels import strided, triton_launch

_VALUES = 1 << 26  # of a pass' queries, and of the partial sums that exist at once
_MOST_PICKS = 1 << 21  # of a pass


class Rows(NamedTuple):
    q: Tensor
    d_out: Tensor
    stats: Tensor


def _shapes(gpu: Gpu, heads: int, keys: Any, values: Any, block_size: int) -> tuple[plan.Shape, plan.Shape]:
    _, page_size, kv_heads, dim = keys.shape
    return plan.shapes(gpu.large_smem, kv_heads, heads // kv_heads, dim, values.shape[3], page_size, block_size)


PARAMETERS: dict[str, Leaf | Group] = {
    "items": Array("rows _"),
    "order": Array("entries", optional=True),
    "queries": Group(Rows, dict.fromkeys(Rows._fields, Array("tokens _ _", vectors=True))),
    "keys": Pages("pages"),
    "values": Pages("pages"),
    "table": Array("requests columns"),
    "block_size": Option(int),
    "scale": Option(float),
}
DKV_OUTPUTS = {
    "places": Array("tiles _", written=True),
    **dict.fromkeys(("d_keys", "d_values"), Array("tiles _ _", written=True, vectors=True)),
}


def _launcher(name: str, dkv: bool, **own: Array) -> Callable[..., None]:
    """Every tensor but the table and the cache is contiguous."""

    def launches(call: Call) -> FixedLaunches:
        shape = _shapes(call.gpu, call.queries.q.shape[1], call.keys, call.values, call.block_size)[dkv]
        arguments = {one: getattr(call, one) for one in ("order", "scale", *own)} | {
            "items": strided(call.items, 1),
            "rows": tuple(vars(call.queries).values()),
            "keys": gathered(call.keys),
            "values": gathered(call.values),
            "table": (*strided(call.table), call.keys.shape[0]),
            "SHAPE": shape,
        }
        if not dkv:
            arguments["k"] = call.blocks and call.blocks.shape[2]
        function = kernels.block_bwd_dkv_kernel if dkv else kernels.block_bwd_dq_kernel
        options: Any = {"num_warps": shape.warps, "num_stages": shape.stages}
        return FixedLaunches(triton_launch(call, name, function, [call.items.shape[0]], arguments, **options))

    return launcher(f"block_backward_{name}", PARAMETERS | own, launches)


_DQ = _launcher(
    "dQ", False, blocks=Array("listed _ k", optional=True), d_q=Array("tokens _ _", written=True, vectors=True)
)
_DKV = _launcher("dKV", True, **DKV_OUTPUTS)


def _preprocess(call: Call) -> FixedLaunches:
    rows, heads, dim = call.out.shape
    arguments: dict[str, Any] = {name: strided(getattr(call, name)) for name in ("out", "lse", "d_lse")}
    arguments |= {name: getattr(call, name) for name in ("d_out", "seen", "window", "stats")}
    arguments |= {"HEADS": heads, "DIM": dim}
    return FixedLaunches(
        triton_launch(call, "preprocess", kernels.bwd_preprocess_kernel, [rows, ceil_div(heads, 16)], arguments)
    )


_PREPROCESS = launcher(
    "block_backward_preprocess",
    {
        **dict.fromkeys(("out", "d_out"), Array("rows _ _", vectors=True)),
        **dict.fromkeys(("lse", "d_lse"), Array("rows _")),
        "seen": Array("rows"),
        "window": Option(int, varies=True),
        "stats": Array("rows _ _", written=True),
    },
    _preprocess,
)


class ByBlock(Backward):
    keys: InBlocks | InRange

    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        q, cache, keys, self._sums = args.q, args.cache, self.keys, self.sums_for("cache")
        gpu, self._capacity = devices.planned_for(q.device), keys.batch.capacity(cache.page_size)
        block_size, k = (0, 1) if isinstance(keys, InRange) else (keys.block_size, keys.k)
        self._window = keys.reach if isinstance(keys, InRange) else self._capacity
        assert gpu is not None
        self._gpu = gpu
        self._dq, self._dkv = _shapes(gpu, q.shape[1], cache.k, cache.v, block_size)
        self._request, self._seen = found_rows(keys.batch, len(q), cache.page_size)
        self._shared = cache.k, cache.v, keys.batch.page_table, block_size, args.scale
        widest = q.shape[1] * max(cache.dim, cache.value_dim)
        self._step = max(1, min(_VALUES // widest, _MOST_PICKS // (cache.kv_heads * k)))

    def work(self) -> Iterator[Work]:
        return ((some, functools.partial(self._run, some)) for some in slices(0, len(self._seen), self._step))

    def _with_stats(self, seen: Tensor, own: Pass) -> Rows:
        """Also writes the pass' deltas."""
        rows = Rows(own.q.contiguous(), own.d_state.out.contiguous(), own.deltas.new_empty(*own.deltas.shape, 4))
        (out, lse), d_lse = own.state, own.d_state.lse
        _PREPROCESS(out, rows.d_out, lse, d_lse, seen.int(), self._window, rows.stats)
        own.deltas.copy_(rows.stats[:, :, 1])
        return rows

    def _picked(self, keys: InBlocks, some: slice) -> Tensor:
        return keys.with_tail(keys.blocks[some], self._seen[some, None, None]).int().contiguous()

    def _run(self, some: slice, own: Pass) -> None:
        keys, seen, blocks = self.keys, self._seen[some], None
        rows = self._with_stats(seen, own)
        sorter = Sorter(self._request[some], seen, keys.batch.requests, self._capacity)
        if isinstance(keys, InBlocks):
            blocks = self._picked(keys, some)
        items = sorter.ranges_for_dq(self._dq) if blocks is None else sorter.blocks_for_dq(self._dq)
        _DQ(*items, rows, *self._shared, blocks, own.d_q)
        if self.found:
            shape = self._dkv
            items = (
                sorter.ranges_for_dkv(shape, self._window)
                if blocks is None
                else sorter.blocks_for_dkv(shape, blocks)[0]
            )
            self._add(items, rows, _DKV)

    def _add(self, items: Items, rows: Rows, dkv: Callable[..., None], *more: object, splits: int = 1) -> None:
        """The kernel gives `splits` partial sums for each item."""
        cache, keys = self.args.cache, self._dkv.keys
        widths, count = (cache.dim, cache.value_dim), len(cache.k) * cache.page_size * cache.kv_heads
        for words in items.words.split(max(1, _VALUES // (keys * sum(widths)))):
            places = words.new_full((splits * len(words), keys), -1, dtype=torch.int64)
            partials = [places.new_empty(*places.shape, width, dtype=torch.float32) for width in widths]
            dkv(words, items.order, rows, *self._shared, places, *partials, *more)
            add_partials(places, count, zip(self._sums[1:], partials, strict=True))


def declines(call: Call) -> str | None:
    reach = Reach.of(call)
    if reach.block_size is not None and (reach.block_size < plan.LEAST_BLOCK or not reach.k):
        return f"it takes one or more blocks of at least {plan.LEAST_BLOCK} keys"
    return sparse.declines(call)


def prepare(backward: type[ByBlock], call: Call) -> HostFunction:
    return HostFunction(
        backward.run, call, True, lambda _, sizes: None if sizes.requests * sizes.columns else "the page table is empty"
    )


BACKEND = Backend("portable by block", functools.partial(prepare, ByBlock), declines)
