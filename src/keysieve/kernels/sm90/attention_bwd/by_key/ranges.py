"""The backward pass over ranges: kernel.cu, whose CTAs add to dQ in a fixed order."""

import functools

import torch

from keysieve.kernels.common.attention_bwd import Pass
from keysieve.kernels.portable.attention_bwd import block as portable
from keysieve.kernels.portable.attention_bwd.block_schedule import Items, Sorter
from keysieve.kernels.sm90.attention_bwd.by_key import launch
from keysieve.kernels.sm90.attention_bwd.by_key import range_kernels as kernels
from keysieve.kernels.sm90.attention_bwd.by_key.launch import DIM, TILE_KEYS, TILE_M
from keysieve.runtime.backends import Backend, Call, FixedLaunches
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Arguments, Array, Option
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.triton_kernels import triton_launch

_SUMS = 1 << 27  # of a pass' dQ, which takes 512 MiB
_MOST_SPLITS, _ITEM_WORDS, _ITEMS_AT_ONCE = 16, 8, 128
_SIZE = Option(int, varies=True)


def _items(call: Call) -> FixedLaunches:
    count = call.items.shape[0]
    arguments = {name: getattr(call, name) for name in ("ranks", "requests", "firsts", "items")}
    arguments |= {"rows": call.ranks.shape[0], "count": count, "sizes": (call.capacity, call.window, call.wave)}
    arguments |= {"KV_HEADS": call.kv_heads, "GROUP": call.group, "TILE_KEYS": TILE_KEYS, "BLOCK": _ITEMS_AT_ONCE}
    grid = [count.ceil_div(_ITEMS_AT_ONCE)]
    return FixedLaunches(triton_launch(call, "schedule", kernels.range_bwd_items_kernel, grid, arguments))


def _gradients(call: Call) -> FixedLaunches:
    own = {name: getattr(call, name) for name in ("dq_sums", "turns", "splits", "started")}
    return FixedLaunches(launch.by_key_launch(call, **own))


def _convert(call: Call) -> FixedLaunches:
    (steps, kv_heads, _), (rows, heads, _) = call.dq_sums.shape, call.d_q.shape
    arguments = {name: getattr(call, name) for name in ("dq_sums", "order", "scale", "d_q")}
    arguments |= {"rows": rows, "KV_HEADS": kv_heads, "GROUP": heads // kv_heads}
    kernel = kernels.range_bwd_convert_dq_kernel
    return FixedLaunches(triton_launch(call, "dQ", kernel, [steps * (4 * kv_heads)], arguments))


_DQ_SUMS = Array("steps _ _", written=True, vectors=True)
_ITEMS = launcher(
    "sm90_range_backward_items",
    {
        "items": Array("rows _", written=True),
        "ranks": Array("entries"),
        **dict.fromkeys(("requests", "firsts"), Array("tiles")),
        **dict.fromkeys(("capacity", "window", "wave"), _SIZE),
        **dict.fromkeys(("kv_heads", "group"), Option(int)),
    },
    _items,
)
_GRADIENTS = launcher(
    "sm90_range_backward",
    {
        **portable.PARAMETERS,
        **portable.DKV_OUTPUTS,
        "dq_sums": _DQ_SUMS,
        "turns": Array("turns", written=True),
        "splits": _SIZE,
        "started": Array("_", written=True),
    },
    _gradients,
)
_CONVERT = launcher(
    "sm90_range_backward_dQ",
    {
        "d_q": Array("rows _ _", written=True, vectors=True),
        "dq_sums": _DQ_SUMS,
        "order": Array("rows"),
        "scale": Option(float),
    },
    _convert,
)


class _OverRanges(portable.ByBlock):
    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        self._step = max(1, _SUMS // (args.q.shape[1] * DIM))

    def _run(self, some: slice, own: Pass) -> None:
        kv_heads, group, requests = self._dkv.kv_heads, self._dkv.group, self.keys.batch.requests
        rows, steps = self._with_stats(self._seen[some], own), ceil_div(len(own.q) * group, TILE_M)
        dq_sums = own.deltas.new_zeros(steps, kv_heads, TILE_M * DIM)
        sorter = Sorter(self._request[some], self._seen[some], requests, self._capacity)
        (ranks, order), tiles = sorter.by_length, sorter.tiles(TILE_KEYS)
        words = order.new_zeros(len(tiles[0]) * kv_heads, _ITEM_WORDS)
        # A prompt's first tile has twice the average work, and must not take longer than an SM's share.
        splits = min(max(1, round(2 * self._gpu.multiprocessors / len(words))), _MOST_SPLITS)
        wave = max(1, self._gpu.multiprocessors // splits)
        _ITEMS(words, ranks, *tiles, self._capacity, self._window, wave, kv_heads, group)
        turns = order.new_zeros((steps + requests) * kv_heads)

        def gradients(*shared: object) -> None:
            _GRADIENTS(*shared, dq_sums, turns, splits, torch.zeros_like(turns[:1]))

        self._add(Items(words, order), rows, gradients, splits=splits)
        _CONVERT(own.d_q, dq_sums, order, self.args.scale)


def _declines(call: Call) -> str | None:
    return launch.declines(call) or (None if call.blocks is None else "it takes ranges")


BACKEND = Backend("sm90 by range", functools.partial(portable.prepare, _OverRanges), _declines, launch.NEEDS)
