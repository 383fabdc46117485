"""A pass' gradients, by row for the queries and by key for the cache."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve.batch.rows import seen_by
from keysieve.caches.kv import KVCache
from keysieve.ops.attention.backward.by_block import kernels, plan
from keysieve.ops.attention.backward.by_block.items import Items, Sorter
from keysieve.ops.attention.backward.in_torch import Sums
from keysieve.ops.attention.backward.listed import gathered
from keysieve.ops.attention.backward.passes import Pass, Work, strided
from keysieve.ops.gradients import tiles
from keysieve.ops.gradients.attended import InBlocks, InRange, slices
from keysieve.ops.gradients.differentiable import Gradients
from keysieve.ops.gradients.tiles import Tile
from keysieve.runtime import device as devices
from keysieve.runtime.backends import Backend, Call, FixedLaunches
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Group, Leaf, Option, Pages
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.triton_kernels import triton_launch

_VALUES = 1 << 26  # of a pass' queries, and of the partial sums that exist at once
_MOST_PICKS = 1 << 21  # of a pass


class Rows(NamedTuple):
    q: Tensor
    d_out: Tensor
    facts: Tensor


def _shapes(gpu: devices.Gpu, heads: int, keys: Any, values: Any, block_size: int) -> tuple[plan.Shape, plan.Shape]:
    _, page_size, kv_heads, dim = keys.shape
    return plan.shapes(gpu.tuned, kv_heads, heads // kv_heads, dim, values.shape[3], page_size, block_size)


def _operation(name: str, by_key: bool, **own: Array) -> Operation:
    """Every tensor but the table and the cache is contiguous."""

    def launches(call: Call) -> FixedLaunches:
        shape = _shapes(call.gpu, call.lines.q.shape[1], call.keys, call.values, call.block_size)[by_key]
        arguments = {one: getattr(call, one) for one in ("order", "scale", *own)} | {
            "items": strided(call.items, 1),
            "rows": tuple(vars(call.lines).values()),
            "keys": gathered(call.keys),
            "values": gathered(call.values),
            "table": (*strided(call.table), call.keys.shape[0]),
            "SHAPE": shape,
        }
        if not by_key:
            arguments["k"] = call.blocks and call.blocks.shape[2]
        function = kernels.by_key_kernel if by_key else kernels.by_row_kernel
        options: Any = {"num_warps": shape.warps, "num_stages": shape.stages}
        return FixedLaunches(triton_launch(call, name, function, [call.items.shape[0]], arguments, **options))

    parameters: dict[str, Leaf | Group] = {
        "items": Array("rows _"),
        "order": Array("entries", optional=True),
        "lines": Group(Rows, dict.fromkeys(Rows._fields, Array("tokens _ _", vectors=True))),
        "keys": Pages("pages"),
        "values": Pages("pages"),
        "table": Array("requests columns"),
        "block_size": Option(int),
        "scale": Option(float),
    }
    return Operation(name, parameters | own, lambda *_: None, [Backend("portable", "gpu", launches)])


BY_ROW = _operation(
    "gradients_by_row",
    False,
    blocks=Array("listed _ k", optional=True),
    d_q=Array("tokens _ _", written=True, vectors=True),
)
BY_KEY = _operation(
    "gradients_by_key",
    True,
    places=Array("rows _", written=True),
    d_keys=Array("rows _ _", written=True, vectors=True),
    d_values=Array("rows _ _", written=True, vectors=True),
)


def _find_facts(call: Call) -> FixedLaunches:
    rows, heads, dim = call.out.shape
    arguments: dict[str, Any] = {name: strided(getattr(call, name)) for name in ("out", "lse", "d_lse")}
    arguments |= {name: getattr(call, name) for name in ("d_out", "seen", "window", "facts")}
    arguments |= {"HEADS": heads, "DIM": dim}
    return FixedLaunches(
        triton_launch(call, "find facts", kernels.facts_kernel, [rows, ceil_div(heads, 16)], arguments)
    )


FIND_FACTS = Operation(
    "gradients_facts",
    {
        **dict.fromkeys(("out", "d_out"), Array("rows _ _", vectors=True)),
        **dict.fromkeys(("lse", "d_lse"), Array("rows _")),
        "seen": Array("rows"),
        "window": Option(int, varies=True),
        "facts": Array("rows _ _", written=True),
    },
    lambda *_: None,
    [Backend("portable", "gpu", _find_facts)],
)


class ByBlock:
    """A `Method`."""

    def __init__(self, q: Tensor, cache: KVCache, keys: InBlocks | InRange, scale: float, asked: Sequence[str]) -> None:
        self.found: Gradients = {}
        self._sums, self._cache, self._keys = Sums.of("cache", cache, asked, self.found), cache, keys
        gpu, self._capacity = devices.gpu_of(q.device), keys.batch.capacity(cache.page_size)
        block_size, k = (0, 1) if isinstance(keys, InRange) else (keys.block_size, keys.k)
        self._window = keys.reach if isinstance(keys, InRange) else self._capacity
        assert gpu is not None
        self._by_row, self._by_key = _shapes(gpu, q.shape[1], cache.k, cache.v, block_size)
        self._request, self._seen = seen_by(keys.batch, len(q), self._capacity)
        self._shared = cache.k, cache.v, keys.batch.page_table, block_size, scale
        widest = q.shape[1] * max(cache.dim, cache.value_dim)
        self._step = max(1, min(_VALUES // widest, _MOST_PICKS // (cache.kv_heads * k)))

    def work(self) -> Iterator[Work]:
        return ((some, functools.partial(self._run, some)) for some in slices(0, len(self._seen), self._step))

    def _with_facts(self, seen: Tensor, own: Pass) -> Rows:
        """Also writes the pass' deltas."""
        rows = Rows(own.q.contiguous(), own.d_state.out.contiguous(), own.deltas.new_empty(*own.deltas.shape, 4))
        (out, lse), d_lse = own.state, own.d_state.lse
        FIND_FACTS.run(out, rows.d_out, lse, d_lse, seen.int(), self._window, rows.facts, dispatched=True)
        own.deltas.copy_(rows.facts[:, :, 1])
        return rows

    def _picked(self, keys: InBlocks, some: slice) -> Tensor:
        return keys.with_tail(keys.blocks[some], self._seen[some, None, None]).int().contiguous()

    def _run(self, some: slice, own: Pass) -> None:
        keys, seen, blocks = self._keys, self._seen[some], None
        rows = self._with_facts(seen, own)
        sorter = Sorter(self._request[some], seen, keys.batch.requests, self._capacity)
        if isinstance(keys, InBlocks):
            blocks = self._picked(keys, some)
        items = sorter.ranges_by_row(self._by_row) if blocks is None else sorter.blocks_by_row(self._by_row)
        BY_ROW.run(*items, rows, *self._shared, blocks, own.d_q, dispatched=True)
        if self.found:
            shape = self._by_key
            items = (
                sorter.ranges_by_key(shape, self._window) if blocks is None else sorter.blocks_by_key(shape, blocks)[0]
            )
            self._add(items, rows, BY_KEY)

    def _add(self, items: Items, rows: Rows, by_key: Operation, *more: Tensor) -> None:
        """Requests may share pages, so the items' sums are added by slot, in sorted order."""
        shape, widths = self._by_key, (self._cache.dim, self._cache.value_dim)
        for some in slices(0, len(items.words), max(1, _VALUES // (shape.keys * sum(widths)))):
            words = items.words[some]
            places = words.new_full((len(words), shape.keys), -1, dtype=torch.int64)  # `explain` launches nothing
            partials = [places.new_empty(*places.shape, width, dtype=torch.float32) for width in widths]
            by_key.run(words, items.order, rows, *self._shared, places, *partials, *more, dispatched=True)
            for total, partial in zip(self._sums[1:], partials, strict=True):
                if total is not None:
                    tiles.add_at(total.flatten(0, 1)[:, None], Tile(places), places[:, None] >= 0, partial[:, :, None])


def serves(keys: InBlocks | InRange) -> bool:
    """For a 16-bit cache on a GPU."""
    if isinstance(keys, InBlocks) and (keys.block_size < plan.LEAST_BLOCK or not keys.k):
        return False
    return keys.batch.page_table.numel() > 0
