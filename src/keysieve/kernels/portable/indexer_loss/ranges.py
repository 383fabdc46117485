"""The indexer's loss over all the keys that rows see, where a request's rows share each read of them."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from keysieve.batch.find import found_rows
from keysieve.kernels.common import tiles
from keysieve.kernels.common.gradients import gradient_buffer, store_gradients
from keysieve.kernels.common.indexer_loss import join
from keysieve.kernels.common.sources import keys_by_head
from keysieve.kernels.common.tiles import EVERY_HEAD, Tile
from keysieve.kernels.portable.indexer_loss import lists
from keysieve.kernels.portable.indexer_loss import range_launch as launch
from keysieve.kernels.portable.indexer_loss import range_plan as plan
from keysieve.kernels.portable.indexer_loss.range_plan import PADDING, padded
from keysieve.runtime.backends import Backend, Call, HostFunction
from keysieve.runtime.signature import Arguments
from keysieve.runtime.sizes import ceil_div, power_of_two_above
from keysieve.runtime.symbols import Sizes


class Pass(NamedTuple):
    """Some rows, and their requests' keys as one list. range_kernels.py describes the tensors. A dead slot is -1."""

    rows: slice
    ranges: Tensor
    slots: Tensor
    index_keys: Tensor
    biases: Tensor

    def new_matrix(self, dtype: torch.dtype) -> Tensor:
        return self.ranges.new_empty(len(self.ranges), len(self.slots), dtype=dtype)

    def new_parts(self, each: int) -> Tensor:
        """[rows, tiles of keys, each], for what a row has in a tile. They start as the logarithms of no mass."""
        return self.biases.new_full((len(self.ranges), len(self.slots) // PADDING, each), -math.inf)


class Side(NamedTuple):
    """One of a row's divergences: attention's heads, and their KV heads. It has the same slice of the index heads."""

    heads: slice
    kv_heads: slice


class Gradients(NamedTuple):
    """A pass writes its rows of the first two, and adds to the index keys' [slots, 1, dim] if those are asked for."""

    q: Tensor
    weights: Tensor
    keys: Tensor | None


def _by_tile_row(values: Tensor, has_keys: Tensor) -> Tensor:
    """[rows, heads, n] with both leading axes padded, and zeros in rows without keys, whose NaN would reach dK."""
    rows, heads, width = values.shape
    out = values.new_empty(padded(rows), power_of_two_above(heads), width)
    out[rows:], out[:, heads:] = 0, 0
    torch.where(has_keys[..., None], values, values.new_zeros(()), out=out[:rows, :heads])
    return out


class OverRanges:
    """One call's. A subclass may have a kernel of its own for the target."""

    target_kernel = staticmethod(launch.TARGET)

    def __init__(self, args: Arguments) -> None:
        self.args, (rows, heads, dim), self._keys = args, args.index_q.shape, keys_by_head(args.cache)
        self._relu, self._weights = args.weights is not None, args.weights
        self._sides = [Side(EVERY_HEAD, EVERY_HEAD)]
        if args.weights is None:
            group, self._weights = args.q.shape[1] // heads, args.out.loss.new_full((rows, heads), dim**-0.5)
            self._sides = [Side(slice(n * group, (n + 1) * group), slice(n, n + 1)) for n in range(heads)]

    def _passes(self) -> Iterator[Pass]:
        """It waits for the lengths, unless one pass takes any. `explain` gets equal requests that fill the table.

        A prompt's longest pass comes first, and lets the host get ahead again.
        Indices start as zeros, since `recording` launches no kernel.
        """
        batch, rows, page_size = self.args.batch, len(self.args.q), self.args.cache.page_size
        capacity, (request, seen) = batch.capacity(page_size), found_rows(batch, rows, page_size)
        passes: Iterable[tuple[slice, int]] = [(slice(0, rows), batch.requests * capacity)]
        if not plan.fits(rows, batch.requests * capacity):
            if seen.is_meta:
                owners = torch.arange(rows, device="cpu") * batch.requests // rows
                passes = plan.passes(owners, torch.full_like(owners, capacity))
            else:
                passes = plan.passes(*torch.stack([request, seen]).cpu())
        return (
            self._pass(some, request[some], seen[some], padded(max(keys, 1))) for some, keys in reversed(list(passes))
        )

    def _pass(self, rows: slice, request: Tensor, seen: Tensor, keys: int) -> Pass:
        batch, index = self.args.batch, self.args.index_cache.buffer
        longest = seen.new_zeros(batch.requests + 1)
        longest[1:].scatter_reduce_(0, request, seen, "amax")
        ranges, slots = (seen.new_zeros(shape, dtype=torch.int32) for shape in ((padded(len(seen)), 2), (keys,)))
        own = Pass(rows, ranges, slots, index.new_empty(keys, index.shape[2]), self.args.out.loss.new_empty(keys))
        pages = min(len(index), len(self._keys))
        launch.LIST(request, seen, batch.page_table, longest.cumsum(0), pages, index[:, :, None], *own[1:])
        return own

    def _teacher(self, own: Pass, side: Side) -> tuple[Tensor | float, ...]:
        q, keys = self.args.q[own.rows, side.heads], self._keys[:, :, side.kv_heads]
        return q, own.ranges, keys, own.slots, self.args.scale

    def _score(self, own: Pass, side: Side, stats: Tensor | None, out: Tensor) -> None:
        target, heads = own.new_matrix(torch.float32), (own.rows, side.kv_heads)
        self.target_kernel(*self._teacher(own, side), self.args.out.heads[own.rows, side.heads], target)
        student = self.args.index_q[heads], self._weights[heads], own.ranges, own.index_keys, self._relu
        launch.SCORES(*student, own.biases, target, stats, out)

    def _gradients(self, own: Pass, side: Side, stats: Tensor, found: Gradients) -> None:
        d_scores, heads = own.new_matrix(torch.bfloat16), (own.rows, side.kv_heads)
        self._score(own, side, stats, d_scores)
        has_keys = stats[:, 2:] != -math.inf
        q = _by_tile_row(self.args.index_q[heads], has_keys)
        weights = _by_tile_row(self._weights[heads][..., None].float(), has_keys)[..., 0]
        chunks = ceil_div(len(own.ranges), plan.CHUNK)
        parts = None if found.keys is None else found.keys.new_empty(chunks, *own.index_keys.shape)
        outputs = found.q[heads], found.weights[heads], parts
        launch.GRADIENTS(q, weights, own.ranges, own.index_keys, self._relu, d_scores, *outputs)
        if found.keys is not None and parts is not None:  # requests may share pages
            slots = own.slots.long()[None]
            tiles.add_at(found.keys, Tile(slots), slots[None] >= 0, parts.sum(0)[None, :, None])

    @classmethod
    def run_forward(cls, args: Arguments) -> None:
        self, totals = cls(args), args.out
        divergences = torch.empty_like(totals.target)
        if args.lse is not None:
            totals.heads.copy_(args.lse)
        for own in self._passes():
            for n, side in enumerate(self._sides):
                lse = totals.heads[own.rows, side.heads]
                if args.lse is None:
                    parts = own.new_parts(lse.shape[1])
                    launch.TARGET(*self._teacher(own, side), None, parts.flatten(1))
                    lse.copy_(parts[: len(lse)].logsumexp(1))
                parts = own.new_parts(3)
                self._score(own, side, None, parts.flatten(1))
                found = join(*parts[: len(lse)].unbind(2))
                divergences[own.rows, n], totals.target[own.rows, n], totals.student[own.rows, n] = found
        totals.loss.copy_(divergences.mean(1))

    @classmethod
    def run_backward(cls, args: Arguments) -> None:
        self, totals, cache = cls(args), args.out, args.index_cache
        d_q, slots = gradient_buffer(args, "index_q"), len(cache.buffer) * cache.page_size
        d_keys = None if args.grads.index_cache_buffer is None else totals.loss.new_zeros(slots, 1, cache.dim)
        found = Gradients(d_q, totals.loss.new_empty(d_q.shape[:2]), d_keys)
        factors = args.d_out.loss[:, None].expand_as(totals.target) / len(self._sides)
        stats = torch.stack([factors, totals.target, totals.student], 2)
        for own in self._passes():
            for n, side in enumerate(self._sides):
                self._gradients(own, side, stats[own.rows, n], found)
        store_gradients(args, weights=found.weights, index_cache_buffer=found.keys)


def declines(call: Call) -> str | None:
    return lists.declines(call) if call.slots is None else "it takes all the keys that a row sees, and slots are given"


def _declines_sizes(call: Call, sizes: Sizes) -> str | None:
    least, capacity = plan.LEAST_ROWS_PER_REQUEST, sizes.columns * call.index_cache.buffer.shape[1]
    if 0 < sizes.requests <= sizes.rows // least and 0 < capacity <= plan.MOST_KEYS:
        return None
    return f"it takes {least} rows or more for each request, and a capacity of 1 to {plan.MOST_KEYS:,} keys"


def prepare(run: Callable[[Arguments], None], call: Call) -> HostFunction:
    return HostFunction(run, call, True, _declines_sizes)


FORWARD, BACKWARD = (
    Backend("portable by tile", functools.partial(prepare, run), declines)
    for run in (OverRanges.run_forward, OverRanges.run_backward)
)
