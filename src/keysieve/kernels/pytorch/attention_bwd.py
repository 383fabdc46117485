"""Attention's backward pass in plain PyTorch, for any cache."""

import functools

import torch

from keysieve.caches.kv import KVCache
from keysieve.kernels.common import tiles
from keysieve.kernels.common.attention_bwd import HeadRows, Sums, TileByTile
from keysieve.kernels.common.gradients import softmax_weights
from keysieve.kernels.common.sources import dims
from keysieve.kernels.common.tiles import Room, Tile
from keysieve.runtime.signature import Arguments


def add_tile(rows: HeadRows, tile: Tile, sums: Sums, scale: float) -> None:
    live, dtype = tile.live(sums.cache), rows.d_q.dtype
    keys, values = tiles.read(sums.cache, tile, dtype)
    q, d_out, lse, delta = (tiles.of_rows(one[:, tile.kv_heads].to(dtype), live) for one in rows[:4])
    weights = tiles.only_live(softmax_weights(tiles.logits(q, keys, live, scale), lse[..., None]), live)
    d_products = scale * weights * (torch.einsum("brghd,bngd->brghn", d_out, values) - delta[..., None])
    rows.d_q[:, tile.kv_heads] += tiles.times_keys(d_products, keys, live).flatten(0, 1)
    if sums.d_values is not None:
        tiles.add_at(sums.d_values, tile, live, torch.einsum("brghn,brghd->bngd", weights, d_out))
    if sums.d_keys is not None:
        d_keys = torch.einsum("brghn,brghd->bngd", tiles.only_live(d_products, live), q)
        if not isinstance(sums.cache, KVCache):
            d_keys[..., : values.shape[3]] += torch.einsum("brghn,brghd->bngd", weights, d_out)
        tiles.add_at(sums.d_keys, tile, live, d_keys)


class InTorch(TileByTile):
    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        kv_heads, *widths = dims(args.cache)
        self.runs = self.keys.runs(Room.on(args.q.device, kv_heads * max(widths), args.q.shape[1]))
        self.adders = [functools.partial(add_tile, sums=self.sums_for(name), scale=args.scale) for name in self.caches]
