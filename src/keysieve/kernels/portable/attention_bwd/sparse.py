"""The backward pass over lists of slots, for any 16-bit cache. Blocks and ranges go as lists too."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from keysieve import formats
from keysieve.caches.kv import KVCache
from keysieve.kernels.common.attention_bwd import HeadRows, Sums, TileByTile
from keysieve.kernels.common.sources import dims
from keysieve.kernels.common.tiles import Tile
from keysieve.kernels.portable.attention_bwd import fixed_point as passes
from keysieve.kernels.portable.attention_bwd import sparse_kernels as kernels
from keysieve.kernels.portable.attention_bwd.fixed_point import Target
from keysieve.kernels.portable.attention_bwd.sparse_launch import ListLaunches, bounds_of, gathered, max_abs_of
from keysieve.runtime.backends import Backend, Call, FixedLaunches, HostFunction
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Arguments, Array, Group, Option, Pages


class Values(NamedTuple):
    """A `KVCache`'s. A latent has none."""

    buffer: Tensor


def declines(call: Call) -> str | None:
    """Of a call with attention's `q` and caches."""
    for cache in filter(None, (call.cache, getattr(call, "extra_cache", None))):
        if formats.named(cache.format).quantized:
            return f"it reads 16-bit caches, and one has the format {cache.format}"
    group = call.q.shape[1] // (call.cache.k.shape[2] if hasattr(call.cache, "k") else 1)
    return None if 0 < group <= passes.MOST_HEADS else f"it takes 1 to {passes.MOST_HEADS} heads for each KV head"


def _launches(call: Call) -> FixedLaunches:
    own = ListLaunches(call, call.d_out.shape[2])
    stored = {"p": own.for_each_head(), "ds": own.for_each_head()}
    inputs = {"q": call.q, "d_out": call.d_out, **stored}
    more = {"keys": own.keys, "values": call.values and gathered(call.values.buffer), "scale": call.scale}
    more |= {"key_bounds": bounds_of(call.d_keys), "value_bounds": bounds_of(call.d_values)}
    own.by_tile("dS", kernels.bwd_ds_kernel, stats=call.stats, **inputs, **more)
    own.add_dq(stored["ds"], call.d_q)
    own.add_dkv(call.d_keys, **inputs | ({} if call.values is None else {"d_out": None}))
    own.add_dkv(call.d_values, **inputs | {"q": None})
    return own.prepared()


_LAUNCH = launcher(
    "listed_gradients",
    {
        **dict.fromkeys(("q", "d_out", "stats"), Array("rows _ _", vectors=True)),  # all are contiguous
        "keys": Pages("pages"),
        "values": Group(Values, {"buffer": Pages("pages")}, optional=True),
        "slots": Array("rows k"),
        "scale": Option(float),
        "d_q": Array("rows _ _", written=True, vectors=True),
        "d_keys": passes.target_parameter("key_slots"),
        "d_values": passes.target_parameter("value_slots"),
    },
    _launches,
)


class Adder:
    """For one cache."""

    def __init__(self, sums: Sums, scale: float) -> None:
        self._cache, self._scale = sums.cache, scale
        self._targets = [None if one is None else Target.of(one) for one in (sums.d_keys, sums.d_values)]

    def __call__(self, rows: HeadRows, tile: Tile) -> None:
        q, d_out, lse, delta, d_q = (one[:, tile.kv_heads].flatten(1, 2) for one in rows)
        inputs = q.contiguous(), d_out.contiguous(), torch.stack([lse, delta, max_abs_of(q), max_abs_of(d_out)], 2)
        if isinstance(self._cache, KVCache):
            keys, values = self._cache.k[:, :, tile.kv_heads], Values(self._cache.v[:, :, tile.kv_heads])
        else:
            keys, values = self._cache.buffer[:, :, None], None
        targets = [one and Target(*(part[:, tile.kv_heads] for part in one)) for one in self._targets]
        slots = tile.slots if tile.visible is None else tile.lists(tile.live(self._cache))
        _LAUNCH(*inputs, keys, values, slots, self._scale, d_q, *targets)


class _OverLists(TileByTile):
    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        kv_heads, weights = (
            dims(args.cache)[0],
            passes.WEIGHTS // (2 if args.q.dtype == torch.float16 else 1),
        )  # in fp32
        self.runs = self.as_lists().runs(passes.room_for(kv_heads, args.q.shape[1] // kv_heads, weights))
        self.adders = [Adder(self.sums_for(name), args.scale) for name in self.caches]


BACKEND = Backend("portable", functools.partial(HostFunction, _OverLists.run, launches=True), declines)
