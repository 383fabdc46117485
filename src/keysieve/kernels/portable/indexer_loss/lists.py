"""The products of the indexer's loss, on the Triton kernels for lists.

A range of keys that ranges.py declines goes as a list for each row. Every tensor but the caches, the slots and `d_q` is
contiguous.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from keysieve.kernels.common.indexer_loss import Loss, Student, Sums
from keysieve.kernels.common.sources import dims, keys_by_head
from keysieve.kernels.common.tiles import Room, Tile
from keysieve.kernels.portable.attention_bwd import fixed_point as passes
from keysieve.kernels.portable.attention_bwd import sparse as portable
from keysieve.kernels.portable.attention_bwd.fixed_point import Target
from keysieve.kernels.portable.attention_bwd.sparse_launch import KEYS, ListLaunches, bounds_of, max_abs_of
from keysieve.kernels.portable.indexer_loss import list_kernels as kernels
from keysieve.runtime.backends import Backend, Call, FixedLaunches, HostFunction
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Array, Group, Leaf, Option, Pages
from keysieve.runtime.sizes import ceil_div

_TARGET_KEYS = 128  # each tile reads its row's queries again, and attention's are large
_PRODUCTS = 1 << 28  # of a tile, whose gradients take 512 MiB. The host would not keep up with smaller ones.


def _target(call: Call) -> FixedLaunches:
    own, more = ListLaunches(call, keys=_TARGET_KEYS), {"scale": call.scale, "totals": call.totals, "out": call.out}
    own.by_tile("KL target", kernels.kl_target_kernel, q=call.q, keys=own.keys, **more)
    return own.prepared()


def _score(call: Call) -> FixedLaunches:
    own = ListLaunches(call)
    own.by_tile("score", kernels.kl_scores_kernel, q=call.q, keys=own.keys, weights=call.weights, scores=call.scores)
    return own.prepared()


def _backward(call: Call) -> FixedLaunches:
    own = ListLaunches(call)
    more = {name: getattr(call, name) for name in ("q", "weights", "d_scores", "max_abs", "d_weights")}
    stored, bounds = own.for_each_head(), bounds_of(call.d_keys)
    own.by_tile("KL backward", kernels.kl_backward_kernel, keys=own.keys, ds=stored, bounds=bounds, **more)
    own.add_dq(stored, call.d_q)
    own.add_dkv(call.d_keys, ds=stored, q=call.q, p=None, d_out=None)
    return own.prepared()


def _launcher(name: str, launches: Callable[[Call], FixedLaunches], **own: Leaf | Group) -> Callable[..., None]:
    return launcher(
        name, {"q": Array("rows _ _", vectors=True), "keys": Pages("pages"), "slots": Array("rows k"), **own}, launches
    )


_BY_HEAD = Array("rows _", optional=True)
_TARGET = _launcher("loss_target", _target, scale=Option(float), totals=_BY_HEAD, out=Array("rows n", written=True))
_SCORE = _launcher("loss_scores", _score, weights=_BY_HEAD, scores=Array("rows _ k", written=True))
_BACKWARD = _launcher(
    "loss_gradients",
    _backward,
    weights=_BY_HEAD,
    d_scores=Array("rows _ k"),
    max_abs=Array("rows _"),
    d_q=Array("rows _ _", written=True, vectors=True),
    d_weights=Array("rows tiles _", written=True),
    d_keys=passes.target_parameter("key_slots"),
)


class OnKernels(Loss):
    def room(self) -> Room:
        return passes.room_for(1, max(self.index_q.shape[1], dims(self.cache)[0]), _PRODUCTS)

    @functools.cached_property
    def fixed(self) -> Target:
        return Target.of(self.d_keys)

    def _target(self, rows: slice, tile: Tile, live: Tensor, totals: Tensor | None, width: int) -> Tensor:
        """[rows, g, width]."""
        q, keys = self._by_kv_head(self.q[rows], tile), keys_by_head(self.cache)[:, :, tile.kv_heads]
        out: Tensor = q.new_empty(*q.shape[:2], width, dtype=torch.float32)
        inputs = q.flatten(1, 2).contiguous(), keys, tile.lists(live), self.scale, totals
        _TARGET(*inputs, out.flatten(1))
        return out

    def head_totals(self, rows: slice, tile: Tile, live: Tensor) -> Tensor:
        parts = ceil_div(live.shape[2], _TARGET_KEYS), self.q.shape[1] // dims(self.cache)[0]
        return torch.unflatten(self._target(rows, tile, live, None, parts[0] * parts[1]), 2, parts).logsumexp(2)

    def target(self, rows: slice, tile: Tile, live: Tensor, head_totals: Tensor) -> Tensor:
        totals = self._by_kv_head(head_totals[rows], tile).flatten(1).contiguous()
        by_kv_head = self._target(rows, tile, live, totals, live.shape[2])
        if self.weights is not None and by_kv_head.shape[1] > 1:
            by_kv_head = by_kv_head.logsumexp(1, keepdim=True)
        return torch.unflatten(by_kv_head, 0, live.shape[:2])

    def student(self, rows: slice, tile: Tile, live: Tensor) -> Student:
        q, keys = self.index_q[rows, tile.kv_heads].contiguous(), live.shape[2]
        weights = None if self.weights is None else self.weights[rows].contiguous()
        inputs = q, self.index_cache.buffer[:, :, None], tile.lists(live), weights

        def scores() -> Tensor:
            found = q.new_empty(len(q), q.shape[1] if weights is None else 1, keys, dtype=torch.float32)
            _SCORE(*inputs, found)
            return torch.unflatten(found, 0, live.shape[:2])

        def add(d_scores: Tensor, sums: Sums) -> None:
            parts = d_scores.new_empty(len(q), ceil_div(keys, KEYS), q.shape[1])
            outputs = sums.d_q[:, tile.kv_heads], parts, self.fixed if sums.for_keys else None
            _BACKWARD(*inputs, d_scores.flatten(0, 1).contiguous(), max_abs_of(q), *outputs)
            if weights is not None:
                sums.d_weights.add_(parts.sum(1))

        return Student(scores, add)


def declines(call: Call) -> str | None:
    """In fp16 the scores' gradients would underflow."""
    if call.index_cache.format != "bf16" or call.index_q.shape[1] > passes.MOST_HEADS:
        return f"it takes bf16 index keys, and at most {passes.MOST_HEADS} index heads"
    return portable.declines(call)


FORWARD, BACKWARD = (
    Backend("portable", functools.partial(HostFunction, run, launches=True), declines)
    for run in (OnKernels.run_forward, OnKernels.run_backward)
)
