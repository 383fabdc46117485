"""The indexer's loss and its gradients, a tile at a time. A subclass does the products.

The target is normalised as logarithms, since a head's mass on the keys may underflow. `s` is the axis of a row's
divergences, and `j` that of the index heads in each: one and all, or in MiniMax-M3's form one for each KV head and one.
"""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from keysieve.batch.host import Batch
from keysieve.caches.index import IndexCache
from keysieve.kernels.common import tiles
from keysieve.kernels.common.attended import InBlocks, InRange, Listed, Run
from keysieve.kernels.common.gradients import gradient_buffer, precision, softmax_weights, store_gradients
from keysieve.kernels.common.sources import Cache, dims
from keysieve.kernels.common.tiles import Room, Tile
from keysieve.runtime.signature import Arguments

MOST_KEPT = 8192  # keys in a row's list, for which dI is kept. More would make memory follow rows × keys.


class Results(NamedTuple):
    """The loss, and the logarithms of the sums that normalise each head [rows, heads] and each side [rows, s].

    `d_scores` [rows, s, keys] is the loss' gradient dI for a row's list. Without keys, the backward pass recomputes it.
    """

    loss: Tensor
    heads: Tensor
    target: Tensor
    student: Tensor
    d_scores: Tensor


class Sums(NamedTuple):
    """What a tile adds to: a run's gradients, and whether the index keys' are wanted too."""

    d_q: Tensor
    d_weights: Tensor
    for_keys: bool


class Student(NamedTuple):
    """What gives a tile's scores [B, R, s, n], which are -inf where it is not live, and what takes their gradients."""

    scores: Callable[[], Tensor]
    add: Callable[[Tensor, Sums], None]


def join(divergences: Tensor, target: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The divergence over parts of a row's keys, and the logsumexp of each side, from those of the parts [..., n].

    The parts that `divergences` leaves out at its end are single keys, which have none of their own.
    """
    target_total, logarithms = target.logsumexp(-1), target.log_softmax(-1)
    shares, ratios = logarithms.exp(), logarithms - scores.log_softmax(-1)
    ratios[..., : divergences.shape[-1]] += divergences
    counts = (shares != 0) & (target_total != -math.inf)[..., None]
    return (shares * ratios).where(counts, 0).sum(-1), target_total, scores.logsumexp(-1)


def _d_scores(target: Tensor, scores: Tensor, target_total: Tensor, student_total: Tensor) -> Tensor:
    """dI = softmax I - softmax T."""
    return softmax_weights(scores, student_total) - softmax_weights(target, target_total)


def _after(total: Tensor, logarithms: Tensor) -> Tensor:
    """The earlier keys as one part, and then n more."""
    return torch.cat([total[..., None], logarithms], -1)


@dataclasses.dataclass(frozen=True)
class Loss(ABC):
    """The arguments of a call."""

    index_q: Tensor
    weights: Tensor | None
    index_cache: IndexCache
    q: Tensor
    cache: Cache
    batch: Batch
    slots: Tensor | None
    scale: float
    lse: Tensor | None
    block_size: int | None

    @property
    def _dtype(self) -> torch.dtype:
        return precision(self.q.device)

    @classmethod
    def run_forward(cls, args: Arguments) -> None:
        cls(*args[:-1]).forward(args.out)

    @classmethod
    def run_backward(cls, args: Arguments) -> None:
        cls(*args[:-3]).backward(args)

    @abstractmethod
    def room(self) -> Room: ...

    @abstractmethod
    def head_totals(self, rows: slice, tile: Tile, live: Tensor) -> Tensor:
        """The logsumexp of each head's logits, [rows, g, h]."""

    @abstractmethod
    def target(self, rows: slice, tile: Tile, live: Tensor, head_totals: Tensor) -> Tensor:
        """The logarithm of the sum of the heads' weights, [B, R, s, n]. The totals are all of the call's."""

    @abstractmethod
    def student(self, rows: slice, tile: Tile, live: Tensor) -> Student: ...

    @functools.cached_property
    def d_keys(self) -> Tensor:
        cache = self.index_cache
        return self.q.new_zeros(len(cache.buffer) * cache.page_size, 1, cache.dim, dtype=self._dtype)

    def _runs(self) -> Iterable[Run]:
        if self.slots is None:
            return InRange(self.batch, self.cache.page_size, len(self.q)).runs(self.room())
        if self.block_size is None:
            return Listed([self.slots]).runs(self.room())
        return InBlocks(self.batch, self.cache.page_size, self.slots, self.block_size).runs(self.room())

    def _by_kv_head(self, values: Tensor, tile: Tile) -> Tensor:
        return torch.unflatten(values, 1, (dims(self.cache)[0], -1))[:, tile.kv_heads]

    def find_head_totals(self, totals: Tensor) -> None:
        if self.lse is not None:
            totals.copy_(self.lse)
            return
        totals.fill_(-math.inf)
        for rows, tiles_of in self._runs():
            for tile in tiles_of():
                total = self._by_kv_head(totals[rows], tile)
                total.copy_(total.logaddexp(self.head_totals(rows, tile, tile.live(self.cache, self.index_cache))))

    def forward(self, results: Results) -> None:
        self.find_head_totals(results.heads)
        results.target.fill_(-math.inf), results.student.fill_(-math.inf)
        for rows, tiles_of in self._runs():
            divergences = torch.zeros_like(results.target[rows])
            kept = divergences.new_full((2, *results.d_scores[rows].shape), -math.inf)
            for tile in tiles_of():
                live = tile.live(self.cache, self.index_cache)
                target = self.target(rows, tile, live, results.heads).flatten(0, 1)
                scores = self.student(rows, tile, live).scores().flatten(0, 1)
                own = rows, tile.kv_heads
                sides = _after(results.target[own], target), _after(results.student[own], scores)
                found = join(divergences[:, tile.kv_heads, None], *sides)
                divergences[:, tile.kv_heads], results.target[own], results.student[own] = found
                if kept.numel():
                    kept[0, :, tile.kv_heads, tile.columns], kept[1, :, tile.kv_heads, tile.columns] = target, scores
            results.loss[rows] = divergences.mean(1)
            results.d_scores[rows] = _d_scores(kept[0], kept[1], *(one[rows, :, None] for one in results[2:4]))

    def backward(self, args: Arguments) -> None:
        results, d_loss, for_keys = args.out, args.d_out.loss, args.grads.index_cache_buffer is not None
        d_q = gradient_buffer(args, "index_q")
        found = {"weights": d_q.new_zeros(d_q.shape[:2], dtype=self._dtype)}
        for rows, tiles_of in self._runs():
            sums = Sums(torch.zeros_like(d_q[rows], dtype=self._dtype), found["weights"][rows], for_keys)
            factors = d_loss[rows, None].to(self._dtype) / results.target.shape[1]
            for tile in tiles_of():
                live = tile.live(self.cache, self.index_cache)
                scores, add = self.student(rows, tile, live)
                if results.d_scores.numel():
                    d_scores = results.d_scores[rows, None, tile.kv_heads, tile.columns]
                else:
                    totals = (tiles.of_rows(one[rows, tile.kv_heads, None], live) for one in results[2:4])
                    d_scores = _d_scores(self.target(rows, tile, live, results.heads), scores(), *totals)
                add(d_scores * tiles.of_rows(factors, live)[..., None], sums)
            d_q[rows] = sums.d_q
        store_gradients(args, **found | {"index_cache_buffer": self.d_keys} if for_keys else found)
