"""A bounded piece of some rows' keys, and what the gradients and the loss do with one in plain PyTorch.

Rows are taken in runs, and a run's keys in tiles. In a tile, each of B groups of R rows has its own n slots: R is 1 for
lists, and B is 1 for a request's range of keys. `b`, `r` and `n` name those axes in the products, `g` the KV heads, and
`h` the heads of each.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from keysieve.caches.base import Cache
from keysieve.caches.kv import KVCache
from keysieve.formats.slots import in_cache
from keysieve.runtime import device as devices

# The values in a tile's largest tensor. A few of that size exist at once.
VALUES_ON_GPU, VALUES_ON_CPU = 1 << 25, 1 << 21
_MOST_SHARED_KEYS, _LEAST_K = 2048, 128
EVERY_HEAD = slice(None)


class Tile(NamedTuple):
    """`slots` is [B, n]. A range has `visible` [1, R, n]. Blocks may be for some `kv_heads` alone."""

    slots: Tensor
    visible: Tensor | None = None
    kv_heads: slice = EVERY_HEAD
    source: int = 0
    columns: slice = slice(None)  # of a list

    def live(self, *caches: Cache) -> Tensor:
        """[B, R, n], whether a row attends to a key."""
        live = in_cache(caches[0].buffers[0], self.slots)[:, None]
        for cache in caches[1:]:
            live = live & in_cache(cache.buffers[0], self.slots)[:, None]
        return live if self.visible is None else live & self.visible

    def lists(self, live: Tensor) -> Tensor:
        """[B × R, n], each row's own slots, with -1 for those that are not `live`."""
        return self.slots[:, None].int().where(live, -1).flatten(0, 1)


class Room(NamedTuple):
    """A tile may have `values`. It takes `for_key` for each key that it gathers, and `for_pair` for a row and a key."""

    values: int
    for_key: int
    for_pair: int
    most_rows: int = 1 << 31

    @classmethod
    def on(cls, device: torch.device, for_key: int, for_pair: int) -> "Room":
        return cls(VALUES_ON_CPU if devices.planned_for(device) is None else VALUES_ON_GPU, for_key, max(for_pair, 1))

    def for_lists(self, k: int) -> tuple[int, int]:
        """A tile's rows and keys. A short list counts as `_LEAST_K` keys, which bounds the run's queries too."""
        pairs = max(1, self.values // max(self.for_key, self.for_pair))
        return max(1, min(self.most_rows, pairs // max(k, _LEAST_K))), max(1, min(k, pairs))

    def for_ranges(self) -> tuple[int, int]:
        keys = max(1, min(_MOST_SHARED_KEYS, self.values // self.for_key))
        return max(1, min(self.most_rows, self.values // (max(keys, self.for_key) * self.for_pair))), keys


def read(cache: Cache, tile: Tile, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The keys and values, [B, n, g, dim] each."""
    if isinstance(cache, KVCache):
        own = KVCache(cache.k[:, :, tile.kv_heads], cache.v[:, :, tile.kv_heads], cache.k_scale, cache.v_scale)
        keys, values = own.read(tile.slots)
        return keys.to(dtype), values.to(dtype)
    keys = cache.read(tile.slots)[:, :, None].to(dtype)  # type: ignore[attr-defined]
    return keys, keys[..., : getattr(cache, "value_dim", None)]


def of_rows(values: Tensor, live: Tensor) -> Tensor:
    """From [rows, ...] to [B, R, ...], with zeros for a row that has no key here, since 0 × NaN would spread."""
    values = values.unflatten(0, live.shape[:2])
    return values.where(live.any(2).view(*live.shape[:2], *[1] * (values.dim() - 2)), 0)


def logits(q: Tensor, keys: Tensor, live: Tensor, scale: float) -> Tensor:
    """[B, R, g, h, n], with -inf where a row does not attend to a key."""
    return (scale * torch.einsum("brghd,bngd->brghn", q, keys)).masked_fill_(~live[:, :, None, None], -math.inf)


def times_keys(factors: Tensor, keys: Tensor, live: Tensor) -> Tensor:
    """[B, R, g, h, n] times [B, n, g, dim]. What a row does not attend to adds nothing, though 0 × NaN is NaN."""
    if live.shape[1] > 1:
        finite = keys.isfinite()
        factors = factors.where(finite.all(3).transpose(1, 2)[:, None, :, None], math.nan)
        keys = keys.where(finite, 0)
    return torch.einsum("brghn,bngd->brghd", only_live(factors, live), keys)


def only_live(values: Tensor, live: Tensor) -> Tensor:
    """[B, R, g, h, n], with zeros where a row does not attend to a key."""
    return values.where(live[:, :, None, None], 0)


def add_at(total: Tensor, tile: Tile, live: Tensor, values: Tensor) -> None:
    """Adds `values` [B, n, g, dim] to `total` [slots, kv_heads, dim], in an order that is the same on every run."""
    (slots, kv_heads, dim), used = total.shape, live.any(1)
    # torch adds one slot's values in turn, so the unused ones' zeros are spread out.
    anywhere = torch.arange(used.numel(), device=used.device).view(used.shape) % slots
    rows = tile.slots.where(used, anywhere)
    if kv_heads > 1:
        rows = rows[..., None] * kv_heads + torch.arange(kv_heads, device=used.device)[tile.kv_heads]
    rows = rows.flatten()
    values = values.where(used[..., None, None], 0).reshape(-1, dim)
    if total.is_cuda:  # each kind of device uses atomics for the other's call
        total.view(-1, dim).index_put_((rows,), values, accumulate=True)
    else:
        total.view(-1, dim).index_add_(0, rows, values)
