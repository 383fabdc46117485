"""The products of the indexer's loss, for a tile of one row's list. The arguments are as in attention's backward pass.

    kl_target_kernel:   log Σ over heads of exp(scale · q · key - lse)
    kl_scores_kernel:   I = Σ over index heads of weight · relu(S), where S = index_q · index_key
    kl_backward_kernel: dS = dI · weight where S > 0, and d_weight = Σ dI · relu(S)

Nothing is stored for a key and a head but dS. Without `weights`, each index head has its own I = S / sqrt(dim).
"""

import triton
import triton.language as tl

from keysieve.kernels.portable.attention_bwd.sparse_kernels import (
    add_to_bound,
    gather,
    listed_slots,
    load_heads,
    own_tile,
    stored_at,
)
from keysieve.kernels.portable.softmax import logsumexp


@triton.jit
def _multiply(q: tl.tensor, keys: tl.tuple, slots: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """`own_tile`, its slots, which of them are live, and the products [keys, heads]."""
    row_head, index = own_tile(slots, SHAPE)
    slot, live = listed_slots(slots, row_head // SHAPE.kv_heads, index, keys[5])
    products = tl.full((SHAPE.keys, SHAPE.heads), 0.0, tl.float32)
    for first in range(0, SHAPE.dim, 64):
        dim = first + tl.arange(0, 64)
        tile = gather(keys, slot, live, row_head % SHAPE.kv_heads, dim, SHAPE.dim, SHAPE.page_size)
        products = tl.dot(tile, tl.trans(load_heads(q, row_head, dim, SHAPE.dim, SHAPE)), products)
    return row_head, index, slot, live, products


@triton.jit
def _of_heads(x: tl.tensor, row_head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    head = tl.arange(0, SHAPE.heads)[None, :]
    return tl.load(x + row_head * SHAPE.group + head, head < SHAPE.group, 0.0).to(tl.float32)


@triton.jit
def _store_for_tile(out: tl.tensor, values: tl.tensor, SHAPE: tl.constexpr) -> None:
    """To [rows, kv_heads, tiles, group]."""
    head = tl.arange(0, SHAPE.heads)
    tl.store(out + tl.program_id(0).to(tl.int64) * SHAPE.group + head, values, head < SHAPE.group)


@triton.jit
def kl_target_kernel(
    q: tl.tensor,
    keys: tl.tuple,
    slots: tl.tuple,
    scale: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Gives the target's logarithms [rows, kv_heads, k], or without the heads' `totals`, each tile's part of those."""
    row_head, index, _, live, products = _multiply(q, keys, slots, SHAPE)
    counts = live[:, None] & (tl.arange(0, SHAPE.heads) < SHAPE.group)[None, :]
    if totals is None:
        _store_for_tile(out, logsumexp(tl.where(counts, products * scale, float("-inf")), 0), SHAPE)
    else:
        logarithms = tl.where(counts, products * scale - _of_heads(totals, row_head, SHAPE), float("-inf"))
        tl.store(out + row_head * slots[3] + index, logsumexp(logarithms, 1), index < slots[3])


@triton.jit
def kl_scores_kernel(
    q: tl.tensor, keys: tl.tuple, slots: tl.tuple, weights: tl.tensor, scores: tl.tensor, SHAPE: tl.constexpr
) -> None:
    row, index, _, live, products = _multiply(q, keys, slots, SHAPE)
    head = tl.arange(0, SHAPE.heads)[None, :]
    if weights is None:
        own = tl.where(live[:, None], products * SHAPE.dim**-0.5, float("-inf"))
        inside = (index < slots[3])[:, None] & (head < SHAPE.group)
        tl.store(scores + (row * SHAPE.group + head) * slots[3] + index[:, None], own, inside)
    else:
        own = tl.sum(tl.where(products < 0, 0.0, products) * _of_heads(weights, row, SHAPE), 1)
        tl.store(scores + row * slots[3] + index, tl.where(live, own, float("-inf")), index < slots[3])


@triton.jit
def kl_backward_kernel(
    q: tl.tensor,
    keys: tl.tuple,
    slots: tl.tuple,
    weights: tl.tensor,
    d_scores: tl.tensor,
    max_abs: tl.tensor,
    ds: tl.tensor,
    d_weights: tl.tensor,
    bounds: tl.tuple,
    SHAPE: tl.constexpr,
) -> None:
    """Stands in for attention's `bwd_ds_kernel`. `d_weights` gets each tile's part."""
    head = tl.arange(0, SHAPE.heads)[None, :]
    if weights is None:
        row, index = own_tile(slots, SHAPE)
        slot, live = listed_slots(slots, row, index, keys[5])
        at = (row * SHAPE.group + head) * slots[3] + index[:, None]
        own = tl.load(d_scores + at, live[:, None] & (head < SHAPE.group), 0.0) * SHAPE.dim**-0.5
    else:
        row, index, slot, live, products = _multiply(q, keys, slots, SHAPE)
        passes = ~(products <= 0) & live[:, None] & (head < SHAPE.group)  # as through torch's relu, NaN does
        d_score = tl.load(d_scores + row * slots[3] + index, live, 0.0)[:, None]
        _store_for_tile(d_weights, tl.sum(tl.where(passes, d_score * products, 0.0), 0), SHAPE)
        own = tl.where(passes, d_score * _of_heads(weights, row, SHAPE), 0.0)
    own = own.to(q.dtype.element_ty)
    tl.store(ds + stored_at(row, index, slots[3], SHAPE), own, live[:, None])
    if bounds is not None:
        add_to_bound(bounds, slot, live, 0, tl.sum(tl.abs(own.to(tl.float32)) * _of_heads(max_abs, row, SHAPE), 1))
