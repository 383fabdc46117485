"""The indexer's loss over selected blocks, in MiniMax-M3's form. The rows that pick a block share each read of it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from keysieve.batch.find import found_rows
from keysieve.kernels.common.attended import InBlocks
from keysieve.kernels.common.gradients import gradient_buffer, store_gradients
from keysieve.kernels.common.indexer_loss import MOST_KEPT, Results
from keysieve.kernels.common.passes import slices
from keysieve.kernels.common.sources import keys_by_head
from keysieve.kernels.portable.attention_bwd.block_plan import LEAST_BLOCK, KeyTiles
from keysieve.kernels.portable.attention_bwd.block_schedule import Sorter
from keysieve.kernels.portable.attention_bwd.partials import add_partials
from keysieve.kernels.portable.attention_bwd.sparse_launch import gathered
from keysieve.kernels.portable.indexer_loss import block_kernels as kernels
from keysieve.kernels.portable.indexer_loss import divergence, lists
from keysieve.runtime import device as devices
from keysieve.runtime.backends import Backend, Call, FixedLaunches, HostFunction
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Arguments, Array, Leaf, Option, Pages
from keysieve.runtime.sizes import ceil_div, dot_side, power_of_two_above
from keysieve.runtime.symbols import Sizes
from keysieve.runtime.triton_kernels import strided, triton_launch, wide

_VALUES = 1 << 26  # of a pass' T, of its I, and of the partial sums that exist at once
_MOST_ENTRIES = 512  # of an item
_MOST_DIM = 128


class Shape(NamedTuple):
    """A step multiplies `picks` by `keys`. The backward pass leaves attention's sizes out."""

    kv_heads: int
    k: int
    block_size: int
    page_size: int
    index_dim: int
    index_block: int
    keys: int
    picks: int = 64
    group: int = 0
    dim: int = 0
    dim_block: int = 0


def _tile_keys(block_size: int, large_smem: bool) -> int:
    return min(128 if large_smem else 64, power_of_two_above(block_size))


def _launch(call: Call, stage: str, kernel: Any, own: dict[str, Any], **sizes: int) -> FixedLaunches:
    (_, kv_heads, dim), size = call.index_q.shape, call.block_size
    keys = _tile_keys(size, call.gpu.large_smem)
    arguments = own | {
        "items": strided(call.items, 1),
        "picks": call.picks,
        "table": (*strided(call.table), wide(call.pages)),
        "index_q": call.index_q,
        "index_keys": gathered(call.index_keys),
        "SHAPE": Shape(kv_heads, call.k, size, call.index_keys.shape[1], dim, dot_side(dim), keys, **sizes),
    }
    options: Any = {"num_warps": 4 if sizes else 8, "num_stages": 3 if call.gpu.large_smem else 2}
    return FixedLaunches(triton_launch(call, stage, kernel, [call.items.shape[0]], arguments, **options))


def _sides(call: Call) -> FixedLaunches:
    (_, heads, dim), own = call.q.shape, {one: getattr(call, one) for one in ("seen", "q", "lse", "scale")}
    own |= {"keys": gathered(call.keys), "target": call.target, "scores": call.scores}
    sizes = {"group": heads // call.keys.shape[2], "dim": dim, "dim_block": dot_side(dim)}
    return _launch(call, "KL target", kernels.block_sides_kernel, own, **sizes)


def _gradients(call: Call) -> FixedLaunches:
    own = {name: getattr(call, name) for name in ("d_scores", "d_loss", "d_q", "places", "d_keys")}
    return _launch(call, "KL backward", kernels.block_kl_bwd_kernel, own)


_SHARED: dict[str, Leaf] = {
    "items": Array("rows _"),
    "picks": Array("entries"),
    "table": Array("requests columns"),
    "pages": Option(int, varies=True),  # that both caches have
    **dict.fromkeys(("block_size", "k"), Option(int)),
    "index_q": Array("tokens _ _", vectors=True),
    "index_keys": Pages("index_pages"),
}
_SIDES = launcher(
    "block_loss_sides",
    {
        **_SHARED,
        "seen": Array("tokens"),
        "q": Array("tokens _ _", vectors=True),
        "keys": Pages("key_pages"),
        "lse": Array("tokens _"),
        "scale": Option(float),
        **dict.fromkeys(("target", "scores"), Array("tokens _ _", written=True, vectors=True)),
    },
    _sides,
)
_GRADIENTS = launcher(
    "block_loss_gradients",
    {
        **_SHARED,
        "d_scores": Array("tokens _ _", vectors=True),
        "d_loss": Array("tokens"),
        "d_q": Array("tokens _ _ _", written=True, vectors=True),
        "places": Array("tiles _", optional=True, written=True),
        "d_keys": Array("key_tiles _ _", optional=True, written=True, vectors=True),
    },
    _gradients,
)


class Pass(NamedTuple):
    """Some rows, the keys that they see, their items, and the kernels' next arguments."""

    rows: slice
    seen: Tensor
    items: Tensor
    shared: tuple[Any, ...]


class _ByBlock(lists.OnKernels):
    slots: Tensor
    block_size: int

    @functools.cached_property
    def _tiles(self) -> KeyTiles:
        gpu = devices.planned_for(self.q.device)
        assert gpu is not None
        return KeyTiles(self.index_q.shape[1], 1, self.block_size, _tile_keys(self.block_size, gpu.large_smem))

    @property
    def _partials(self) -> int:
        """Of d_index_q, for a row and a KV head."""
        return self.slots.shape[2] * ceil_div(self.block_size, self._tiles.keys)

    def _passes(self) -> Iterator[Pass]:
        (rows, kv_heads, dim), k, index = self.index_q.shape, self.slots.shape[2], self.index_cache.buffer
        keys = InBlocks(self.batch, self.cache.page_size, self.slots.expand(-1, kv_heads, -1), self.block_size)
        capacity, pages = self.batch.capacity(keys.page_size), min(len(index), len(self.cache.buffers[0]))
        request, seen = found_rows(self.batch, rows, keys.page_size)
        for some in slices(0, rows, max(1, _VALUES // (kv_heads * max(k * self.block_size, self._partials * dim)))):
            sorter = Sorter(request[some], seen[some], self.batch.requests, capacity)
            blocks = keys.with_tail(keys.blocks[some], seen[some, None, None])
            items, picks = sorter.blocks_for_dkv(self._tiles, blocks, _MOST_ENTRIES)
            shared = picks, self.batch.page_table, pages, self.block_size, k
            yield Pass(some, seen[some], items.words, (*shared, self.index_q[some].contiguous(), index[:, :, None]))

    def forward(self, results: Results) -> None:
        self.find_head_totals(results.heads)
        for rows, seen, items, shared in self._passes():
            sides = results.heads.new_full((2, *results.d_scores[rows].shape), -math.inf)
            teacher = self.q[rows].contiguous(), keys_by_head(self.cache), results.heads[rows], self.scale
            _SIDES(items, *shared, seen.int(), *teacher, *sides)
            divergence.finish(sides, results, rows)

    def backward(self, args: Arguments) -> None:
        d_q, for_keys = gradient_buffer(args, "index_q"), args.grads.index_cache_buffer is not None
        (_, kv_heads, dim), keys, d_loss = d_q.shape, self._tiles.keys, args.d_out.loss.contiguous()
        for rows, seen, items, shared in self._passes():
            partials = d_loss.new_zeros(len(seen), kv_heads, self._partials, dim)
            for some in items.split(max(1, _VALUES // (keys * dim))):
                places = seen.new_full((len(some), keys), -1) if for_keys else None
                d_keys = d_loss.new_empty(len(some), keys, dim) if for_keys else None
                _GRADIENTS(some, *shared, args.out.d_scores[rows], d_loss[rows], partials, places, d_keys)
                if places is not None and d_keys is not None:
                    add_partials(places, len(self.d_keys), [(self.d_keys, d_keys)])
            d_q[rows] = partials.sum(2)
        store_gradients(args, index_cache_buffer=self.d_keys if for_keys else None)


def _declines(call: Call) -> str | None:
    size = call.block_size or 0
    if call.weights is not None or size < LEAST_BLOCK or not 0 < call.slots.shape[2] * size <= MOST_KEPT:
        return f"it takes no weights, and blocks of {LEAST_BLOCK} keys or more with at most {MOST_KEPT:,} in a list"
    if max(call.q.shape[2], call.index_q.shape[2]) > _MOST_DIM:
        return f"it takes at most {_MOST_DIM} dims"
    return lists.declines(call)


def _declines_sizes(call: Call, sizes: Sizes) -> str | None:
    has_a_block = sizes.requests and sizes.columns * call.index_cache.buffer.shape[1] >= call.block_size
    return None if has_a_block else "the page table is smaller than a block"


def _prepare(run: Callable[[Arguments], None], call: Call) -> HostFunction:
    return HostFunction(run, call, True, _declines_sizes)


FORWARD, BACKWARD = (
    Backend("portable by block", functools.partial(_prepare, run), _declines)
    for run in (_ByBlock.run_forward, _ByBlock.run_backward)
)
