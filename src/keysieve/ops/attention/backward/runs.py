"""Attention's gradients from its result and `lse`, a run of rows at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from keysieve.caches.kv import KVCache
from keysieve.ops.attention.backward import passes, portable
from keysieve.ops.attention.backward.by_block import launch as by_block
from keysieve.ops.attention.backward.by_block.sm90 import launch as by_pick
from keysieve.ops.attention.backward.in_torch import Rows, Sums, add_tile
from keysieve.ops.attention.backward.passes import Method, Pass, Work
from keysieve.ops.attention.backward.sm90 import method as hopper
from keysieve.ops.attention.checks import Cache, dims
from keysieve.ops.gradients import tiles
from keysieve.ops.gradients.attended import Attended, InBlocks, InRange, InWindows, Run
from keysieve.ops.gradients.differentiable import Gradients
from keysieve.ops.gradients.tiles import Room, Tile
from keysieve.ops.merge.gradients import sinks_gradient
from keysieve.results import AttentionState

_LONGEST_WINDOW = 8192  # as a list. With longer ones, a pass has too few rows to fill a GPU.


class TileByTile:
    """A `Method` in PyTorch, or on the Triton kernels for lists."""

    def __init__(
        self, q: Tensor, caches: dict[str, Cache], keys: Attended, scale: float, asked: Sequence[str], on_kernels: bool
    ) -> None:
        self.found: Gradients = {}
        sums = [Sums.of(name, cache, asked, self.found) for name, cache in caches.items()]
        (self._kv_heads, *widths), self._keys, self.on_kernels = dims(sums[0].cache), keys, on_kernels
        self._adders: Sequence[Callable[[Rows, Tile], None]]
        if on_kernels:
            weights = passes.WEIGHTS // (2 if q.dtype == torch.float16 else 1)  # those are stored in fp32
            self._room = passes.room_for(self._kv_heads, q.shape[1] // self._kv_heads, weights)
            self._adders = [portable.Adder(one, scale) for one in sums]
        else:
            self._room = Room.on(q.device, self._kv_heads * max(widths), q.shape[1])
            self._adders = [functools.partial(add_tile, sums=one, scale=scale) for one in sums]

    def work(self) -> Iterator[Work]:
        return ((run.rows, functools.partial(self._run, run)) for run in self._keys.runs(self._room))

    def _run(self, run: Run, rows: Pass) -> None:
        q, (out, lse), (d_out, d_lse), _, deltas = rows
        torch.sub((d_out.to(deltas.dtype) * out).sum(2), d_lse, out=deltas)
        d_q, groups = q.new_zeros(q.shape, dtype=deltas.dtype), (self._kv_heads, q.shape[1] // self._kv_heads)
        by_kv_head = Rows(*(one.unflatten(1, groups) for one in (q, d_out, lse, deltas, d_q)))
        for tile in run.tiles():
            self._adders[tile.source](by_kv_head, tile)
        rows.d_q.copy_(d_q)


def method_for(q: Tensor, caches: dict[str, Cache], keys: Attended, scale: float, asked: Sequence[str]) -> Method:
    if not portable.serves(q, caches.values()):
        return TileByTile(q, caches, keys, scale, asked, False)
    cache = caches["cache"]
    if isinstance(cache, KVCache) and isinstance(keys, InBlocks | InRange) and by_block.serves(keys):
        if isinstance(keys, InBlocks) and by_pick.serves(q, cache, keys):
            return by_pick.ByPick(q, cache, keys, scale, asked)
        return by_block.ByBlock(q, cache, keys, scale, asked)
    if isinstance(keys, InRange) and keys.reach <= _LONGEST_WINDOW:
        keys = InWindows(keys)
    if not isinstance(keys, InRange) and hopper.serves(q, caches, asked):
        return hopper.OnHopper(q, caches, keys, scale)
    return TileByTile(q, caches, keys, scale, asked, True)


def gradients(
    q: Tensor,
    q_rope: Tensor | None,
    caches: dict[str, Cache],
    keys: Attended,
    scale: float,
    sinks: Tensor | None,
    state: AttentionState,
    d_state: AttentionState,
    asked: Sequence[str],
) -> Gradients:
    """`caches` are by their parameters' names, in the order of the tiles' sources."""
    method = method_for(q, caches, keys, scale, asked)
    parts = {"q": q} if q_rope is None else {"q": q, "q_rope": q_rope}
    found = {name: part.new_empty(part.shape) for name, part in parts.items()}
    deltas = torch.empty_like(state.lse, dtype=tiles.precision(q.device))
    for some, run in method.work():
        whole = q[some] if q_rope is None else torch.cat([q[some], q_rope[some]], 2)
        d_q = found["q"][some] if q_rope is None else torch.empty_like(whole)
        own, d_own = (AttentionState(one.out[some], one.lse[some]) for one in (state, d_state))
        run(Pass(whole, own, d_own, d_q, deltas[some]))
        if q_rope is not None:
            found["q"][some], found["q_rope"][some] = d_q.tensor_split([q.shape[2]], 2)
    if sinks is not None:
        found["sinks"] = sinks_gradient(sinks, state.lse, deltas)
    return found | method.found
