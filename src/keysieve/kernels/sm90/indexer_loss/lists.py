"""The loss over lists of tokens: list_products.cu for each side, and list_bwd.cu for the gradients."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from keysieve.caches.latent import LatentCache
from keysieve.kernels.common.gradients import gradient_buffer, store_gradients
from keysieve.kernels.common.indexer_loss import MOST_KEPT, Results
from keysieve.kernels.common.passes import slices
from keysieve.kernels.common.sources import dims
from keysieve.kernels.common.tiles import Tile
from keysieve.kernels.portable.attention_bwd import fixed_point
from keysieve.kernels.portable.indexer_loss import divergence
from keysieve.kernels.portable.indexer_loss import lists as portable
from keysieve.kernels.sm90.attention_bwd.plan import REPEATS_BYTES
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call, FixedLaunches, HostFunction
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.gpu import HOPPER_SHARED_BYTES, Needs
from keysieve.runtime.launch import Launch
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Arguments, Array, Leaf, Option, Pages
from keysieve.runtime.sizes import power_of_two_above

_INDEX_HEADS, _INDEX_DIM = 64, 128
_BWD_SHARED_BYTES, _BOUNDS_SHARED_BYTES = 100 << 10, REPEATS_BYTES + 16
_PAIRS = 1 << 25  # of a forward pass, whose T and I take 256 MiB

_LIST = {"q": params.STRIDED, "keys": params.STRIDED, "slots": params.integers(2)}
_LIST |= dict.fromkeys(("k", "count"), params.WORD)  # the last is that of the slots in both caches
PRODUCTS_PARAMS = params.Struct(
    "PARAMS", **_LIST, factors=params.STRIDED, out=params.matrix("float"), scale=params.DOUBLE
)
BWD_PARAMS = params.Struct(
    "PARAMS",
    **_LIST,
    **dict.fromkeys(("weights", "d_loss", "d_q"), params.STRIDED),
    d_scores=params.matrix("const float"),
    d_weights=params.matrix("float"),
    bounds=params.pointer("Bound"),
    fixed=params.matrix("int"),
)


@functools.cache
def products_kernel(is_target: bool, heads: int, dim: int, page_size: int) -> CudaKernel:
    tile_n = max(8, power_of_two_above(heads))
    warpgroups, ctas, shared_bytes = *((3, 1) if tile_n > 64 else (2, 2)), tile_n * 2 * dim + 1024
    defines = PRODUCTS_PARAMS.defines | {"IS_TARGET": int(is_target), "HEADS": heads, "TILE_N": tile_n}
    defines |= {"ATOMS": dim // 64, "PAGE_SIZE": page_size, "WARPGROUPS": warpgroups, "CTAS_PER_SM": ctas}
    defines |= {"SHARED_BYTES": shared_bytes}
    program = Program.of("kernels/sm90/indexer_loss/list_products.cu", "keysieve_loss_list_products", defines)
    return CudaKernel(program, 128 * warpgroups, shared_bytes)


@functools.cache
def bwd_kernel(heads: int, page_size: int, for_keys: bool) -> CudaKernel:
    defines = BWD_PARAMS.defines | {"HEADS": heads, "PAGE_SIZE": page_size, "FOR_KEYS": int(for_keys)}
    defines |= {"MOST_ROWS": fixed_point.MOST_ROWS, "SHARED_BYTES": _BWD_SHARED_BYTES}
    program = Program.of("kernels/sm90/indexer_loss/list_bwd.cu", "keysieve_loss_list_bwd", defines)
    return CudaKernel(program, 2 * 128, _BWD_SHARED_BYTES)


@functools.cache
def bounds_kernel(heads: int) -> CudaKernel:
    defines = BWD_PARAMS.defines | {"HEADS": heads, "MOST_ROWS": fixed_point.MOST_ROWS}
    defines |= {"SHARED_BYTES": _BOUNDS_SHARED_BYTES}
    program = Program.of("kernels/sm90/indexer_loss/list_bounds.cu", "keysieve_loss_list_bounds", defines)
    return CudaKernel(program, _INDEX_DIM, _BOUNDS_SHARED_BYTES)


def _list_fields(call: Call) -> dict[str, object]:
    fields = {"q": call.copies.in_vectors(call.q), "keys": call.keys, "slots": call.copies.dense(call.slots)}
    return fields | {"k": call.slots.shape[1], "count": call.count}


def _products(call: Call) -> FixedLaunches:
    (rows, heads, dim), is_target = call.q.shape, call.scale is not None
    fields = _list_fields(call) | {"factors": call.factors, "out": call.out, "scale": call.scale}
    kernel, stage = products_kernel(is_target, heads, dim, call.keys.shape[1]), "KL target" if is_target else "score"
    return FixedLaunches(Launch(call, stage, kernel, PRODUCTS_PARAMS.slots(fields), [rows]))


def _gradients(call: Call) -> FixedLaunches:
    (rows, heads, _), d_keys = call.q.shape, call.d_keys
    fields = _list_fields(call) | {one: getattr(call, one) for one in ("weights", "d_loss", "d_scores", "d_weights")}
    fields |= {"d_q": call.d_q} | ({"bounds": d_keys.bounds, "fixed": d_keys.fixed.permute(0, 2)} if d_keys else {})
    kernel = bwd_kernel(heads, call.keys.shape[1], d_keys is not None)
    main = Launch(call, "KL backward", kernel, BWD_PARAMS.slots(fields), [rows])
    if d_keys is None:
        return FixedLaunches(main)
    bounds = Launch(call, "bound", bounds_kernel(heads), BWD_PARAMS.slots(fields), [rows])
    return FixedLaunches(bounds, main, fixed_point.convert_launch(call, d_keys, fixed_point.MOST_ROWS))


_SHARED: dict[str, Leaf] = {
    "q": Array("rows _ _", vectors=True),
    "keys": Pages("pages"),
    "slots": Array("rows k"),
    "count": Option(int, varies=True),
}
_PRODUCTS = launcher(
    "sm90_loss_products",
    {
        **_SHARED,
        "factors": Array("rows _"),
        "scale": Option(float, optional=True),
        "out": Array("rows k", written=True),
    },
    _products,
)
_GRADIENTS = launcher(
    "sm90_loss_gradients",
    {
        **_SHARED,
        "weights": Array("rows _"),
        "d_loss": Array("rows"),
        "d_scores": Array("rows k"),
        "d_q": Array("rows _ _", written=True),
        "d_weights": Array("rows _", written=True),
        "d_keys": fixed_point.target_parameter("key_slots"),
    },
    _gradients,
)


class _OnHopper(portable.OnKernels):
    """The target over a `KVCache` is Triton's."""

    slots: Tensor
    weights: Tensor

    @property
    def _count(self) -> int:
        return min(len(self.index_cache.buffer), len(self.cache.buffers[0])) * self.cache.page_size

    def _passes(self, step: int) -> Iterator[tuple[slice, Tensor]]:
        for rows in slices(0, len(self.q), step):
            tile = Tile(self.slots[rows, 0])
            is_narrow = tile.slots.dtype == torch.int32
            yield rows, tile.slots if is_narrow else tile.lists(tile.live(self.cache, self.index_cache))

    def forward(self, results: Results) -> None:
        self.find_head_totals(results.heads)
        for rows, slots in self._passes(max(1, _PAIRS // (dims(self.cache)[0] * self.slots.shape[2]))):
            sides = results.heads.new_empty(2, len(slots), 1, slots.shape[1])
            (target, scores), listed = sides[:, :, 0], (slots, self._count)
            if isinstance(self.cache, LatentCache):
                _PRODUCTS(self.q[rows], self.cache.buffer, *listed, results.heads[rows], self.scale, target)
            else:
                live = Tile(slots).live(self.cache, self.index_cache)
                target.copy_(self.target(rows, Tile(slots), live, results.heads)[:, 0, 0])
            _PRODUCTS(self.index_q[rows], self.index_cache.buffer, *listed, self.weights[rows], None, scores)
            divergence.finish(sides, results, rows)

    def backward(self, args: Arguments) -> None:
        d_q, for_keys = gradient_buffer(args, "index_q"), args.grads.index_cache_buffer is not None
        d_weights = args.out.heads.new_empty(d_q.shape[:2])
        for rows, slots in self._passes(self.room().most_rows):
            student = self.index_q[rows], self.index_cache.buffer, slots, self._count, self.weights[rows]
            outputs = d_q[rows], d_weights[rows], self.fixed if for_keys else None
            _GRADIENTS(*student, args.d_out.loss[rows], args.out.d_scores[rows, 0], *outputs)
        store_gradients(args, weights=d_weights, index_cache_buffer=self.d_keys if for_keys else None)


def _declines(call: Call) -> str | None:
    is_list = call.slots is not None and call.block_size is None and 0 < call.slots.shape[2] <= MOST_KEPT
    if not is_list or call.weights is None:
        return f"it takes weights, and lists of 1 to {MOST_KEPT:,} tokens"
    if reason := portable.declines(call):
        return reason
    if call.index_q.shape[1] > _INDEX_HEADS or call.index_q.shape[2] != _INDEX_DIM:
        return f"it takes up to {_INDEX_HEADS} index heads of {_INDEX_DIM} dims"
    buffers = call.index_cache.buffer, getattr(call.cache, "buffer", call.index_cache.buffer)
    return None if all(one.in_vectors() for one in buffers) else "it takes keys that start on multiples of 16 bytes"


FORWARD, BACKWARD = (
    Backend(
        "sm90 by list",
        functools.partial(HostFunction, run, launches=True),
        _declines,
        Needs(("WGMMA", "TMA"), HOPPER_SHARED_BYTES),
    )
    for run in (_OnHopper.run_forward, _OnHopper.run_backward)
)
