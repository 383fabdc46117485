"""Launching the Triton kernels of the loss over ranges. All but queries, weights, `lse` and caches is contiguous."""

from collections.abc import Sequence
from typing import Any

from keysieve.kernels.portable.attention_bwd.sparse_launch import gathered
from keysieve.kernels.portable.indexer_loss import pass_kernels
from keysieve.kernels.portable.indexer_loss import range_kernels as kernels
from keysieve.kernels.portable.indexer_loss import range_plan as plan
from keysieve.runtime.backends import Call, FixedLaunches
from keysieve.runtime.launch import Launch
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Array, Leaf, Option, Pages
from keysieve.runtime.sizes import power_of_two_above
from keysieve.runtime.symbols import Int
from keysieve.runtime.triton_kernels import strided, triton_launch, wide


def _launch(call: Call, stage: str, kernel: Any, grid: Sequence[Int], shape: plan.Shape, **arguments: Any) -> Launch:
    arguments |= {"ranges": call.ranges, "SHAPE": shape}
    return triton_launch(call, stage, kernel, grid, arguments, num_warps=shape.warps, num_stages=shape.stages)


def _list(call: Call) -> FixedLaunches:
    padded, (columns, dim) = call.ranges.shape[0], call.index_keys.shape
    names = "requests", "seen", "starts", "ranges", "slots", "index_keys", "biases"
    arguments = {name: getattr(call, name) for name in names} | {
        "table": strided(call.table),
        "sizes": (call.seen.shape[0], padded, call.table.shape[0], wide(call.pages)),
        "index_cache": gathered(call.index_cache),
        "DIM": dim,
        "DIM_BLOCK": power_of_two_above(dim),
        "PAGE_SIZE": call.index_cache.shape[1],
        "TILE": plan.SET_UP_TILE,
    }
    grid = [(padded + columns) // plan.SET_UP_TILE]
    return FixedLaunches(triton_launch(call, "list keys", pass_kernels.pass_list_kernel, grid, arguments))


def _target(call: Call) -> FixedLaunches:
    _, page_size, kv_heads, dim = call.keys.shape
    shape = plan.target_shape(call.gpu, call.q.shape[1], kv_heads, dim, page_size)
    grid = call.slots.shape[0] // shape.keys, call.ranges.shape[0] // shape.rows
    more = {"q": strided(call.q), "keys": gathered(call.keys), "slots": call.slots, "scale": call.scale}
    more |= {"lse": call.lse and strided(call.lse), "out": strided(call.out, 1)}
    stage = "KL target" if call.lse else "lse"
    return FixedLaunches(_launch(call, stage, kernels.range_target_kernel, grid, shape, **more))


def _scores(call: Call) -> FixedLaunches:
    shape = plan.scores_shape(call.gpu, call.q.shape[1], call.q.shape[2], call.relu)
    grid = call.index_keys.shape[0] // shape.keys, call.ranges.shape[0] // shape.rows
    more = {name: (one := getattr(call, name)) and strided(one, 1) for name in ("target", "stats", "out")}
    more |= {
        "q": strided(call.q),
        "weights": strided(call.weights),
        "index_keys": call.index_keys,
        "biases": call.biases,
    }
    return FixedLaunches(_launch(call, "score", kernels.range_scores_kernel, grid, shape, **more))


def _gradients(call: Call) -> FixedLaunches:
    (rows, heads, dim), padded = call.d_q.shape, call.ranges.shape[0]
    dq, dk = plan.gradient_shapes(call.gpu, heads, dim, call.relu)
    both = {"q": call.q, "weights": call.weights, "index_keys": call.index_keys, "d_scores": strided(call.d_scores, 1)}
    more = {"rows": rows, "d_q": strided(call.d_q, 2), "d_weights": strided(call.d_weights, 1)}
    tiles = padded // dq.rows, dq.head_block // dq.tile_heads
    launches = [_launch(call, "dQ", kernels.range_bwd_dq_kernel, tiles, dq, **both, **more)]
    if call.d_keys is not None:
        grid = call.index_keys.shape[0] // dk.keys, call.d_keys.shape[0]
        more = {"padded_rows": padded, "d_keys": call.d_keys, "CHUNK": plan.CHUNK}
        launches.append(_launch(call, "dK", kernels.range_bwd_dk_kernel, grid, dk, **both, **more))
    return FixedLaunches(*launches)


LIST = launcher(
    "range_loss_list",
    {
        **dict.fromkeys(("requests", "seen"), Array("rows")),
        "table": Array("table_rows table_columns"),
        "starts": Array("table_rows+1"),
        "pages": Option(int, varies=True),
        "index_cache": Pages("index_pages"),
        "ranges": Array("padded _", written=True),
        "slots": Array("columns", written=True),
        "index_keys": Array("columns _", written=True, vectors=True),
        "biases": Array("columns", written=True),
    },
    _list,
)
_QUERIES, _RANGES = Array("rows _ _", vectors=True, contiguous=True), Array("padded _")
_INDEX_KEYS, _MATRIX = Array("columns _", vectors=True), Array("padded columns", vectors=True)
_OUT = Array("padded width", written=True, vectors=True)
TARGET_PARAMETERS: dict[str, Leaf] = {
    "q": _QUERIES,
    "ranges": _RANGES,
    "keys": Pages("pages"),
    "slots": Array("columns"),
    "scale": Option(float),
    "lse": Array("rows _", optional=True),
    "out": _OUT,
}
TARGET = launcher("range_loss_target", TARGET_PARAMETERS, _target)
SCORES = launcher(
    "range_loss_scores",
    {
        "q": _QUERIES,
        "weights": Array("rows _"),
        "ranges": _RANGES,
        "index_keys": _INDEX_KEYS,
        "relu": Option(bool),
        "biases": Array("columns"),
        "target": _MATRIX,
        "stats": Array("rows _", optional=True),
        "out": _OUT,
    },
    _scores,
)
GRADIENTS = launcher(
    "range_loss_gradients",
    {
        "q": Array("padded _ _", vectors=True),
        "weights": Array("padded _", vectors=True),
        "ranges": _RANGES,
        "index_keys": _INDEX_KEYS,
        "relu": Option(bool),
        "d_scores": _MATRIX,
        "d_q": Array("rows _ _", written=True, vectors=True),
        "d_weights": Array("rows _", written=True),
        "d_keys": Array("chunks chunk_columns _", optional=True, written=True, vectors=True),
    },
    _gradients,
)
