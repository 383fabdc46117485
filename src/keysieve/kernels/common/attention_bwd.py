"""Attention's backward pass, a pass of rows at a time. It recomputes P from the forward pass' `lse`.

    P = exp(scale · Q Kᵀ - lse)     dS = P ∘ (dO Vᵀ - delta)     delta = rowsum(dO ∘ O) - d_lse
    dQ = scale · dS K               dK = scale · dSᵀ Q           dV = Pᵀ dO

A latent is its own value, so its gradient is dK + dV.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from keysieve.kernels.common.attended import Attended, InBlocks, InRange, InWindows, Listed, Run
from keysieve.kernels.common.gradients import gradient_buffer, precision, sinks_gradient, store_gradients
from keysieve.kernels.common.sources import TAILS, Cache, dims
from keysieve.kernels.common.tiles import Tile
from keysieve.results import AttentionState
from keysieve.runtime.signature import Arguments

LONGEST_WINDOW = 8192  # as a list. With longer ones, a pass has too few rows to fill a GPU.


class Pass(NamedTuple):
    """Some rows of a call. `d_q` is written, and so are the `deltas`, which are d_out · out - d_lse."""

    q: Tensor
    state: AttentionState
    d_state: AttentionState
    d_q: Tensor
    deltas: Tensor


Work = tuple[slice, Callable[[Pass], None]]


class HeadRows(NamedTuple):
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


class Backward(ABC):
    """One call's, on some back end. `found` gets the sums for the caches, by their names in `grads`."""

    def __init__(self, args: Arguments) -> None:
        self.args, self.found = args, dict[str, Tensor]()
        self.caches: dict[str, Any] = {
            name: one for name in ("cache", "extra_cache") if (one := getattr(args, name, None))
        }
        self.keys: Attended
        if hasattr(args, "slots"):
            self.keys = Listed([slots[:, None] for slots in (args.slots, args.extra_slots) if slots is not None])
        elif args.blocks is None:
            self.keys = InRange(args.batch, args.cache.page_size, len(args.q), args.window)
        else:
            back = None if args.tail is None else TAILS.index(args.tail)
            self.keys = InBlocks(args.batch, args.cache.page_size, args.blocks, args.block_size, back)

    def as_lists(self) -> Attended:
        """The keys, with a range as a list for each row if it is short enough."""
        is_short = isinstance(self.keys, InRange) and self.keys.reach <= LONGEST_WINDOW
        return InWindows(cast(InRange, self.keys)) if is_short else self.keys

    def sums_for(self, name: str) -> Sums:
        """Zeros, for those of a cache's gradients that are asked for."""
        cache, found = self.caches[name], self.found
        (kv_heads, dim, value_dim), like = dims(cache), cache.buffers[0]
        for member, width in ((f"{name}_buffer", dim), (f"{name}_k", dim), (f"{name}_v", value_dim)):
            if getattr(self.args.grads, member, None) is not None:
                found[member] = like.new_zeros(
                    len(like) * cache.page_size, kv_heads, width, dtype=precision(like.device)
                )
        return Sums(cache, found.get(f"{name}_buffer", found.get(f"{name}_k")), found.get(f"{name}_v"))

    @abstractmethod
    def work(self) -> Iterator[Work]: ...

    @classmethod
    def run(cls, args: Arguments) -> None:
        self, q, q_rope = cls(args), args.q, args.q_rope
        d_parts = [gradient_buffer(args, name) for name in ("q", "q_rope") if getattr(args, name) is not None]
        deltas = torch.empty_like(args.out.lse, dtype=precision(q.device))
        for some, run in self.work():
            whole = q[some] if q_rope is None else torch.cat([q[some], q_rope[some]], 2)
            d_q = d_parts[0][some] if q_rope is None else torch.empty_like(whole)
            state, d_state = (AttentionState(one.out[some], one.lse[some]) for one in (args.out, args.d_out))
            run(Pass(whole, state, d_state, d_q, deltas[some]))
            if q_rope is not None:
                d_parts[0][some], d_parts[1][some] = d_q.tensor_split([q.shape[2]], 2)
        if args.sinks is not None:
            self.found["sinks"] = sinks_gradient(args.sinks, args.out.lse, deltas)
        store_gradients(args, **self.found)


class TileByTile(Backward):
    """A subclass sets `runs`, and for each cache one of `adders`, which adds what a tile of its keys contributes."""

    runs: Iterator[Run]
    adders: Sequence[Callable[[HeadRows, Tile], None]]

    def work(self) -> Iterator[Work]:
        return ((run.rows, functools.partial(self._run, run)) for run in self.runs)

    def _run(self, run: Run, rows: Pass) -> None:
        (q, (out, lse), (d_out, d_lse), _, deltas), kv_heads = rows, dims(self.args.cache)[0]
        torch.sub((d_out.to(deltas.dtype) * out).sum(2), d_lse, out=deltas)
        d_q, groups = q.new_zeros(q.shape, dtype=deltas.dtype), (kv_heads, q.shape[1] // kv_heads)
        by_kv_head = HeadRows(*(one.unflatten(1, groups) for one in (q, d_out, lse, deltas, d_q)))
        for tile in run.tiles():
            self.adders[tile.source](by_kv_head, tile)
        rows.d_q.copy_(d_q)
