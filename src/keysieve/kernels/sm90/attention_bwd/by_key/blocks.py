"""The backward pass over blocks of 128 keys of 128 dims: kernel.cu, and then the sum of each row's partial dQ."""

import functools

import triton
import triton.language as tl

from keysieve.kernels.common.attended import InBlocks
from keysieve.kernels.common.attention_bwd import Pass
from keysieve.kernels.common.sources import Reach
from keysieve.kernels.portable.attention_bwd import block as portable
from keysieve.kernels.portable.attention_bwd.block_schedule import Sorter
from keysieve.kernels.sm90.attention_bwd.by_key import launch
from keysieve.runtime.backends import Backend, Call, FixedLaunches
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Arguments, Array
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.triton_kernels import triton_launch

_PICKED_VALUES = 1 << 29  # of a pass' partial sums for the queries, which take 1 GiB


def _dkv(call: Call) -> FixedLaunches:
    _, kv_heads, k, _ = call.dq_partials.shape
    return FixedLaunches(launch.by_key_launch(call, dq_partials=call.dq_partials, picks=kv_heads * k, splits=1))


@triton.jit
def block_bwd_reduce_dq_kernel(
    dq_partials: tl.tensor, blocks: tl.tensor, k: tl.tensor, d_q: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """On a grid of (rows × KV heads, runs of 1,024 values). An unseen one of `blocks` is -1."""
    row_head, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    acc = tl.full((1024,), 0.0, tl.float32)
    for column in tl.range(k, loop_unroll_factor=4):
        inside = index < tl.where(tl.load(blocks + row_head * k + column) >= 0, WIDTH, 0)
        acc += tl.load(dq_partials + (row_head * k + column) * WIDTH + index, inside, 0.0).to(tl.float32)
    tl.store(d_q + row_head * WIDTH + index, acc, index < WIDTH)


def _reduce_dq(call: Call) -> FixedLaunches:
    rows, kv_heads, k, width = call.dq_partials.shape
    arguments = {"dq_partials": call.dq_partials, "blocks": call.blocks, "k": k, "d_q": call.d_q, "WIDTH": width}
    grid = [rows * kv_heads, ceil_div(width, 1024)]
    return FixedLaunches(triton_launch(call, "dQ", block_bwd_reduce_dq_kernel, grid, arguments))


_PARTIALS = Array("listed _ k _", written=True, vectors=True)
_DKV = launcher("sm90_block_backward", {**portable.PARAMETERS, **portable.DKV_OUTPUTS, "dq_partials": _PARTIALS}, _dkv)
_REDUCE_DQ = launcher(
    "sm90_block_backward_dQ",
    {
        "dq_partials": Array("rows _ k _", vectors=True),
        "blocks": Array("rows _ k"),
        "d_q": Array("rows _ _", written=True, vectors=True),
    },
    _reduce_dq,
)


def _declines(call: Call) -> str | None:
    if Reach.of(call).block_size != launch.TILE_KEYS:
        return f"it takes blocks of {launch.TILE_KEYS} keys"
    return launch.declines(call)


class _ByPick(portable.ByBlock):
    keys: InBlocks

    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        self._step = max(1, min(self._step, _PICKED_VALUES // (args.q.shape[1] * launch.DIM * self.keys.k)))

    def _run(self, some: slice, own: Pass) -> None:
        keys, seen, shape = self.keys, self._seen[some], self._dkv
        rows, blocks = self._with_stats(seen, own), self._picked(keys, some)
        dq_partials = own.d_q.new_empty(*blocks.shape, shape.group * launch.DIM)
        items, picks = Sorter(self._request[some], seen, keys.batch.requests, self._capacity).blocks_for_dkv(
            shape, blocks
        )
        self._add(items._replace(order=picks.int()), rows, _DKV, dq_partials)
        _REDUCE_DQ(dq_partials, blocks, own.d_q)


BACKEND = Backend("sm90", functools.partial(portable.prepare, _ByPick), _declines, launch.NEEDS)
