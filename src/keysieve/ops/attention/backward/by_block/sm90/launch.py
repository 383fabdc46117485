"""A pass' gradients: one kernel by key, and the sum of each row's picks.

Every tensor but the table and the cache is contiguous.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from keysieve.caches.kv import KVCache
from keysieve.ops.attention.backward.by_block import launch as portable
from keysieve.ops.attention.backward.by_block.items import Sorter
from keysieve.ops.attention.backward.by_block.sm90 import kernels
from keysieve.ops.attention.backward.passes import Pass
from keysieve.ops.gradients.attended import InBlocks
from keysieve.runtime import device as devices
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call, FixedLaunches
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Group, Leaf
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.triton_kernels import triton_launch

_SIZE, _STAGES = 128, 3  # of a block, and of its keys' dims
_SHARED_BYTES = (96 + 32 * _STAGES + 4) << 10
_PICKED_VALUES = 1 << 29  # of a pass' partial sums for the queries, which take 1 GiB

PARAMS = params.Struct(
    "PARAMS",
    items=params.pointer("const Item"),
    order=params.pointer("const int"),
    **dict.fromkeys(("q", "d_out"), params.pointer("const u16")),
    facts=params.pointer("const float4"),
    **dict.fromkeys(("keys", "values"), params.STRIDED),
    table=params.integers(2),
    places=params.pointer("i64"),
    **dict.fromkeys(("d_keys", "d_values"), params.pointer("float")),
    d_queries=params.pointer("u16"),
    **dict.fromkeys(("pages", "picks"), params.WORD),
    scale=params.DOUBLE,
)


@functools.cache
def by_key_kernel(kv_heads: int, group: int, page_size: int) -> CudaKernel:
    defines = PARAMS.defines | {"KV_HEADS": kv_heads, "GROUP": group, "PAGE_SIZE": page_size, "STAGES": _STAGES}
    defines |= {"SHARED_BYTES": _SHARED_BYTES}
    program = Program.of("ops/attention/backward/by_block/sm90/by_key.cu", "keysieve_by_key", defines)
    return CudaKernel(program, 3 * 128, _SHARED_BYTES)


def _by_key(call: Call) -> Launch:
    (pages, page_size, kv_heads, _), q = call.keys.shape, call.lines.q
    fields = {name: getattr(call, name) for name in ("items", "order", "table", "places", "d_keys", "d_values")}
    fields |= {name: call.copies.in_vectors(getattr(call, name)) for name in ("keys", "values")} | vars(call.lines)
    fields |= {"d_queries": call.d_queries, "pages": pages, "picks": kv_heads * call.d_queries.shape[2]}
    kernel = by_key_kernel(kv_heads, q.shape[1] // kv_heads, page_size)
    return Launch(call, "sum by key", kernel, PARAMS.slots(fields | {"scale": call.scale}), [call.items.shape[0]])


def _sum_picks(call: Call) -> Launch:
    rows, kv_heads, k, width = call.d_queries.shape
    arguments = {"d_queries": call.d_queries, "blocks": call.blocks, "k": k, "d_q": call.d_q, "WIDTH": width}
    grid = [rows * kv_heads, ceil_div(width, 1024)]
    return triton_launch(call, "sum the picks", kernels.sum_picks_kernel, grid, arguments)


def _operation(name: str, launch: Callable[[Call], Launch], **parameters: Leaf | Group) -> Operation:
    backend = Backend("sm90", "hopper", lambda call: FixedLaunches(launch(call)))
    return Operation(f"gradients_{name}", parameters, lambda *_: None, [backend])


BY_KEY = _operation(
    "by_pick",
    _by_key,
    **portable.BY_KEY.signature.parameters,
    d_queries=Array("listed _ k _", written=True, vectors=True),
)
SUM_PICKS = _operation(
    "of_picks",
    _sum_picks,
    d_queries=Array("rows _ k _", vectors=True),
    blocks=Array("rows _ k"),
    d_q=Array("rows _ _", written=True, vectors=True),
)


def serves(q: Tensor, cache: KVCache, keys: InBlocks) -> bool:
    """Of the calls that `portable.serves`. The logits' gradients are too small for fp16's range."""
    gpu = devices.gpu_of(q.device)
    tuned = gpu is not None and gpu.tuned and q.dtype == torch.bfloat16
    return tuned and cache.dim == cache.value_dim == keys.block_size == _SIZE


class ByPick(portable.ByBlock):
    _keys: InBlocks

    def __init__(self, q: Tensor, cache: KVCache, keys: InBlocks, scale: float, asked: Sequence[str]) -> None:
        super().__init__(q, cache, keys, scale, asked)
        self._step = max(1, min(self._step, _PICKED_VALUES // (q.shape[1] * _SIZE * keys.k)))

    def _run(self, some: slice, own: Pass) -> None:
        keys, seen, shape = self._keys, self._seen[some], self._by_key
        rows, blocks = self._with_facts(seen, own), self._picked(keys, some)
        d_queries = own.d_q.new_empty(*blocks.shape, shape.group * _SIZE)
        items, picks = Sorter(self._request[some], seen, keys.batch.requests, self._capacity).blocks_by_key(
            shape, blocks
        )
        self._add(items._replace(order=picks.int()), rows, BY_KEY, d_queries)
        SUM_PICKS.run(d_queries, blocks, own.d_q, dispatched=True)
