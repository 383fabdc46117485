"""The products of the indexer's loss, in plain PyTorch."""

import math

import torch
from torch import Tensor

from keysieve.kernels.common import tiles
from keysieve.kernels.common.indexer_loss import Loss, Student, Sums
from keysieve.kernels.common.sources import dims
from keysieve.kernels.common.tiles import Room, Tile


class InTorch(Loss):
    def room(self) -> Room:
        kv_heads, dim, value_dim = dims(self.cache)
        for_key = max(kv_heads * max(dim, value_dim), self.index_cache.dim)
        return Room.on(self.q.device, for_key, max(self.q.shape[1], self.index_q.shape[1]))

    def _logits(self, rows: slice, tile: Tile, live: Tensor) -> Tensor:
        """[B, R, g, h, n]."""
        q = self._by_kv_head(self.q[rows], tile).to(self._dtype).unflatten(0, live.shape[:2])
        return tiles.logits(q, tiles.read(self.cache, tile, self._dtype)[0], live, self.scale)

    def head_totals(self, rows: slice, tile: Tile, live: Tensor) -> Tensor:
        return self._logits(rows, tile, live).logsumexp(4).flatten(0, 1)

    def target(self, rows: slice, tile: Tile, live: Tensor, head_totals: Tensor) -> Tensor:
        totals = tiles.of_rows(self._by_kv_head(head_totals[rows], tile), live)
        logarithms = self._logits(rows, tile, live) - totals[..., None]
        return logarithms.logsumexp(3) if self.weights is None else logarithms.logsumexp((2, 3))[:, :, None]

    def student(self, rows: slice, tile: Tile, live: Tensor) -> Student:
        q, root = self.index_q[rows].to(self._dtype), math.sqrt(self.index_cache.dim)
        q = tiles.of_rows(q[:, tile.kv_heads, None] if self.weights is None else q[:, None], live)
        weights = None if self.weights is None else tiles.of_rows(self.weights[rows].to(self._dtype), live)
        keys = self.index_cache.read(tile.slots).to(self._dtype)
        products = torch.einsum("brsjd,bnd->brsjn", q, keys)
        products = products if weights is None else products.relu_()

        def scores() -> Tensor:
            found = (
                products[:, :, :, 0] / root if weights is None else torch.einsum("brj,brsjn->brsn", weights, products)
            )
            return found.masked_fill(~live[:, :, None], -math.inf)

        def add(d_scores: Tensor, sums: Sums) -> None:
            if weights is None:
                d_products = d_scores[:, :, :, None] / root
            else:
                sums.d_weights.add_(
                    torch.einsum("brsn,brsjn->brj", d_scores, tiles.only_live(products, live)).flatten(0, 1)
                )
                d_products = (weights[:, :, None, :, None] * d_scores[:, :, :, None]).masked_fill_(products == 0, 0)
            d_q = tiles.times_keys(d_products.flatten(2, 3)[:, :, None], keys[:, :, None], live)
            sums.d_q[:, tile.kv_heads] += d_q[:, :, 0].flatten(0, 1)
            if sums.for_keys:
                d_keys = torch.einsum("brsjn,brsjd->bnd", tiles.only_live(d_products, live), q)[:, :, None]
                tiles.add_at(self.d_keys, Tile(tile.slots), live, d_keys)

        return Student(scores, add)
