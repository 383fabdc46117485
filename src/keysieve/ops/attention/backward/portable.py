"""What one tile of listed keys adds to the gradients, on the Triton kernels."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from keysieve import formats
from keysieve.caches.kv import KVCache
from keysieve.ops.attention.backward import kernels, passes
from keysieve.ops.attention.backward.in_torch import Rows, Sums
from keysieve.ops.attention.backward.listed import ListLaunches, bounds_of, gathered, largest_of
from keysieve.ops.attention.backward.passes import Target
from keysieve.ops.attention.checks import Cache, dims
from keysieve.ops.gradients.tiles import Tile
from keysieve.runtime import device as devices
from keysieve.runtime.backends import Backend, Call, FixedLaunches
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Group, Option, Pages


class Values(NamedTuple):
    """A `KVCache`'s. A latent has none."""

    buffer: Tensor


def serves(q: Tensor, caches: Iterable[Cache]) -> bool:
    return devices.gpu_of(q.device) is not None and all(
        not formats.named(one.format).quantized and 0 < q.shape[1] // dims(one)[0] <= passes.MOST_HEADS
        for one in caches
    )


def _launches(call: Call) -> FixedLaunches:
    own = ListLaunches(call, call.d_out.shape[2])
    stored = {"weights": own.for_each_head(), "d_products": own.for_each_head()}
    inputs = {"q": call.q, "d_out": call.d_out, **stored}
    more = {"keys": own.keys, "values": call.values and gathered(call.values.buffer), "scale": call.scale}
    more |= {"key_bounds": bounds_of(call.d_keys), "value_bounds": bounds_of(call.d_values)}
    own.by_tile("weigh", kernels.weigh_kernel, facts=call.facts, **inputs, **more)
    own.to_queries(stored["d_products"], call.d_q)
    own.to_keys(call.d_keys, **inputs | ({} if call.values is None else {"d_out": None}))
    own.to_keys(call.d_values, **inputs | {"q": None})
    return own.prepared()


LISTED_GRADIENTS = Operation(
    "listed_gradients",
    {
        **dict.fromkeys(("q", "d_out", "facts"), Array("rows _ _", vectors=True)),  # all are contiguous
        "keys": Pages("pages"),
        "values": Group(Values, {"buffer": Pages("pages")}, optional=True),
        "slots": Array("rows k"),
        "scale": Option(float),
        "d_q": Array("rows _ _", written=True, vectors=True),
        "d_keys": passes.target_parameter("key_slots"),
        "d_values": passes.target_parameter("value_slots"),
    },
    lambda *_: None,
    [Backend("portable", "gpu", _launches)],
)


class Adder:
    """Stands in for `in_torch.add_tile`, for one source."""

    def __init__(self, sums: Sums, scale: float) -> None:
        self._cache, self._scale = sums.cache, scale
        self._targets = [None if one is None else Target.of(one) for one in (sums.d_keys, sums.d_values)]

    def __call__(self, rows: Rows, tile: Tile) -> None:
        q, d_out, lse, delta, d_q = (one[:, tile.kv_heads].flatten(1, 2) for one in rows)
        inputs = q.contiguous(), d_out.contiguous(), torch.stack([lse, delta, largest_of(q), largest_of(d_out)], 2)
        if isinstance(self._cache, KVCache):
            keys, values = self._cache.k[:, :, tile.kv_heads], Values(self._cache.v[:, :, tile.kv_heads])
        else:
            keys, values = self._cache.buffer[:, :, None], None
        targets = [one and Target(*(part[:, tile.kv_heads] for part in one)) for one in self._targets]
        slots = tile.slots if tile.visible is None else tile.lists(tile.live(self._cache))
        LISTED_GRADIENTS.run(*inputs, keys, values, slots, self._scale, d_q, *targets, dispatched=True)
