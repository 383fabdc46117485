"""What one tile of keys adds to the gradients, in plain PyTorch.

With P = exp(logits - lse), a logit's gradient is P · (d_out · value - delta), where delta = d_out · out - d_lse.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from keysieve.caches.kv import KVCache
from keysieve.ops.attention.checks import Cache, dims
from keysieve.ops.gradients import tiles
from keysieve.ops.gradients.differentiable import Gradients
from keysieve.ops.gradients.tiles import Tile
from keysieve.ops.merge.gradients import share_of


class Rows(NamedTuple):
    """A run's, as [rows, kv_heads, heads of each, ...]. `d_q` is added to."""

    q: Tensor
    d_out: Tensor
    lse: Tensor
    delta: Tensor
    d_q: Tensor


class Sums(NamedTuple):
    """A cache, and those of its gradients that are asked for, as [slots, kv_heads, dim]. A latent has only `d_keys`."""

    cache: Cache
    d_keys: Tensor | None
    d_values: Tensor | None

    @classmethod
    def of(cls, name: str, cache: Cache, asked: Sequence[str], found: Gradients) -> "Sums":
        """Zeros, which it also enters in `found`."""
        (kv_heads, dim, value_dim), like = dims(cache), cache.buffers[0]
        slots, dtype = len(like) * cache.page_size, tiles.precision(like.device)
        for member, width in (("buffer", dim), ("k", dim), ("v", value_dim)):
            if f"{name}.{member}" in asked:
                found[f"{name}.{member}"] = like.new_zeros(slots, kv_heads, width, dtype=dtype)
        return cls(cache, found.get(f"{name}.buffer", found.get(f"{name}.k")), found.get(f"{name}.v"))


def add_tile(rows: Rows, tile: Tile, sums: Sums, scale: float) -> None:
    live, dtype = tile.live(sums.cache), rows.d_q.dtype
    keys, values = tiles.read(sums.cache, tile, dtype)
    q, d_out, lse, delta = (tiles.of_rows(one[:, tile.kv_heads].to(dtype), live) for one in rows[:4])
    weights = tiles.only_live(share_of(tiles.logits(q, keys, live, scale), lse[..., None]), live)
    d_products = scale * weights * (torch.einsum("brghd,bngd->brghn", d_out, values) - delta[..., None])
    rows.d_q[:, tile.kv_heads] += tiles.times_keys(d_products, keys, live).flatten(0, 1)
    if sums.d_values is not None:
        tiles.add_at(sums.d_values, tile, live, torch.einsum("brghn,brghd->bngd", weights, d_out))
    if sums.d_keys is not None:
        d_keys = torch.einsum("brghn,brghd->bngd", tiles.only_live(d_products, live), q)
        if not isinstance(sums.cache, KVCache):
            d_keys[..., : values.shape[3]] += torch.einsum("brghn,brghd->bngd", weights, d_out)
        tiles.add_at(sums.d_keys, tile, live, d_keys)
