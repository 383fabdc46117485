"""The backward pass over lists of slots, for a pass of rows.

    bwd_ds_kernel:      P = exp(scale · Q Kᵀ - lse) and dS = scale · P ∘ (dO Vᵀ - delta), [rows, kv_heads, k, heads]
    bwd_dq_kernel:      dQ += dS K
    bwd_dkv_kernel:     fixed[slot] += round((dSᵀ Q or Pᵀ dO) / the key's scale), by atomics
    bwd_convert_kernel: dK or dV += fixed · the key's scale

Many rows add to a key, and in fixed point their order cannot change the sum. A key's `bounds` hold the most that one
row adds and the number of rows, from which all find the same scale. A cache comes as (pointer, four strides, slots).
"""

import triton
import triton.language as tl

_NOT_FINITE = tl.constexpr(255)
_FP16_TOP = tl.constexpr(14)  # the highest exponent that cannot round to infinity


@triton.jit
def listed_slots(slots: tl.tuple, row: tl.tensor, index: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`slots` is (pointer, two strides, k)."""
    slot = tl.load(slots[0] + row * slots[1] + index.to(tl.int64) * slots[2], index < slots[3], -1)
    return slot.to(tl.int64), (slot >= 0) & (slot < count)


@triton.jit
def own_tile(slots: tl.tuple, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """On a grid of (rows × KV heads × tiles): the first two as one number, and the tile's places in the list."""
    tiles, program = tl.cdiv(slots[3], SHAPE.keys), tl.program_id(0)
    return (program // tiles).to(tl.int64), program % tiles * SHAPE.keys + tl.arange(0, SHAPE.keys)


@triton.jit
def gather(
    cache: tl.tuple,
    slot: tl.tensor,
    live: tl.tensor,
    kv_head: tl.tensor,
    dim: tl.tensor,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    page, token = slot.to(tl.uint32) // PAGE_SIZE, slot.to(tl.uint32) % PAGE_SIZE
    start = cache[0] + page.to(tl.int64) * cache[1] + token.to(tl.int64) * cache[2] + kv_head * cache[3]
    return tl.load(start[:, None] + dim.to(tl.int64)[None, :] * cache[4], live[:, None] & (dim < DIM)[None, :], 0.0)


@triton.jit
def load_heads(x: tl.tensor, row_head: tl.tensor, dim: tl.tensor, DIM: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """Of a contiguous [rows × kv_heads, group, DIM]."""
    head = tl.arange(0, SHAPE.heads)[:, None]
    return tl.load(
        x + (row_head * SHAPE.group + head) * DIM + dim[None, :], (head < SHAPE.group) & (dim < DIM)[None, :], 0.0
    )


@triton.jit
def add_products(acc: tl.tensor, factors: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """`acc + factors @ tile`, with the factors rounded to the tile's 16 bits.

    P and dS are too small for fp16's range, so there each row is first scaled by a power of two.
    """
    if tile.dtype == tl.float16:
        exponent = tl.max(factors.to(tl.int32, bitcast=True) >> 23 & 0xFF, 1)
        exponent = tl.maximum(exponent, _FP16_TOP + 1)[:, None] - _FP16_TOP
        scale_back, inverse = (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23)
        acc += tl.dot((factors * inverse.to(tl.float32, bitcast=True)).to(tl.float16), tile) * scale_back
    else:
        acc = tl.dot(factors.to(tile.dtype), tile, acc)
    return acc


@triton.jit
def stored_at(row_head: tl.tensor, index: tl.tensor, k: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return (row_head * k + index)[:, None] * SHAPE.heads + tl.arange(0, SHAPE.heads)[None, :]


@triton.jit
def add_to_bound(bounds: tl.tuple, slot: tl.tensor, live: tl.tensor, kv_head: tl.tensor, most: tl.tensor) -> None:
    """Floats that are not negative order as their bits do, with NaN last."""
    place = bounds[0] + slot * bounds[1] + kv_head * bounds[2]
    tl.atomic_max(place, most.to(tl.int32, bitcast=True) & 0x7FFFFFFF, live, sem="relaxed")
    tl.atomic_add(place + 1, 1, live, sem="relaxed")


@triton.jit
def _exponent(place: tl.tensor, live: tl.tensor, UNCOUNTED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The biased exponent e of a key's bound, and whether the key is listed.

    Its sum is under 2 ** (e - 126), so a scale of 2 ** (e - 156) keeps the integer under 2 ** 30. That scale has the
    biased exponent e - 29, and its inverse 283 - e. With e of at least 30, both are normal numbers.
    """
    most, count = tl.load(place, live, 0).to(tl.float32, bitcast=True), tl.load(place + 1, live, 0)
    total = most * (count + UNCOUNTED)
    return tl.maximum(total.to(tl.int32, bitcast=True) >> 23 & 0xFF, 30), (count > 0) | (most != 0)


@triton.jit
def bwd_ds_kernel(
    q: tl.tensor,
    d_out: tl.tensor,
    stats: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    slots: tl.tuple,
    scale: tl.tensor,
    p: tl.tensor,
    ds: tl.tensor,
    key_bounds: tl.tuple,
    value_bounds: tl.tuple,
    SHAPE: tl.constexpr,
) -> None:
    """A head's `stats` are its lse, its delta, and its largest q and d_out."""
    row_head, index = own_tile(slots, SHAPE)
    kv_head = row_head % SHAPE.kv_heads
    slot, live = listed_slots(slots, row_head // SHAPE.kv_heads, index, keys[5])
    products = tl.full((SHAPE.keys, SHAPE.heads), 0.0, tl.float32)
    dp = tl.full((SHAPE.keys, SHAPE.heads), 0.0, tl.float32)
    for first in range(0, max(SHAPE.dim, SHAPE.value_dim), 64):
        dim = first + tl.arange(0, 64)
        tile = gather(keys, slot, live, kv_head, dim, SHAPE.dim, SHAPE.page_size)
        products = tl.dot(tile, tl.trans(load_heads(q, row_head, dim, SHAPE.dim, SHAPE)), products)
        if values is not None:
            tile = gather(values, slot, live, kv_head, dim, SHAPE.value_dim, SHAPE.page_size)
        dp = tl.dot(tile, tl.trans(load_heads(d_out, row_head, dim, SHAPE.value_dim, SHAPE)), dp)

    head = tl.arange(0, SHAPE.heads)[None, :]
    own, real = stats + (row_head * SHAPE.group + head) * 4, head < SHAPE.group
    lse = tl.load(own, real, 0.0)
    probs = tl.exp(products * scale - tl.where(lse == float("-inf"), 0.0, lse))
    d_scores = (probs * (dp - tl.load(own + 1, real, 0.0)) * scale).to(ds.dtype.element_ty)
    place, counts = stored_at(row_head, index, slots[3], SHAPE), live[:, None] & real
    probs, d_scores = tl.where(counts, probs, 0.0).to(p.dtype.element_ty), tl.where(counts, d_scores, 0.0)
    tl.store(p + place, probs, live[:, None])
    tl.store(ds + place, d_scores, live[:, None])

    to_key = tl.sum(tl.abs(d_scores.to(tl.float32)) * tl.load(own + 2, real, 0.0), 1)
    to_value = tl.sum(probs.to(tl.float32) * tl.load(own + 3, real, 0.0), 1)
    if values is None:
        to_key += to_value
    if key_bounds is not None:
        add_to_bound(key_bounds, slot, live, kv_head, to_key)
    if value_bounds is not None:
        add_to_bound(value_bounds, slot, live, kv_head, to_value)


@triton.jit
def bwd_dq_kernel(ds: tl.tensor, keys: tl.tuple, slots: tl.tuple, d_q: tl.tuple, SHAPE: tl.constexpr) -> None:
    """The grid is (rows × KV heads × spans of dims)."""
    spans = (SHAPE.dim + SHAPE.span - 1) // SHAPE.span
    row_head, dim = (
        (tl.program_id(0) // spans).to(tl.int64),
        tl.program_id(0) % spans * SHAPE.span + tl.arange(0, SHAPE.span),
    )
    row, kv_head = row_head // SHAPE.kv_heads, row_head % SHAPE.kv_heads
    acc = tl.full((SHAPE.span, SHAPE.heads), 0.0, tl.float32)
    for first in range(0, slots[3], SHAPE.keys):
        index = first + tl.arange(0, SHAPE.keys)
        slot, live = listed_slots(slots, row, index, keys[5])
        tile = gather(keys, slot, live, kv_head, dim, SHAPE.dim, SHAPE.page_size)
        stored = tl.load(ds + stored_at(row_head, index, slots[3], SHAPE), live[:, None], 0.0)
        if tile.dtype == tl.float16:
            acc += tl.trans(add_products(0.0, tl.trans(stored), tile))
        else:
            acc = tl.dot(tl.trans(tile), stored, acc)
    head = tl.arange(0, SHAPE.heads)[None, :]
    place = d_q[0] + row * d_q[1] + (kv_head * SHAPE.group + head) * d_q[2] + dim[:, None] * d_q[3]
    inside = (head < SHAPE.group) & (dim < SHAPE.dim)[:, None]
    tl.store(place, tl.load(place, inside) + acc, inside)


@triton.jit
def bwd_dkv_kernel(
    ds: tl.tensor,
    q: tl.tensor,
    p: tl.tensor,
    d_out: tl.tensor,
    slots: tl.tuple,
    count: tl.tensor,
    bounds: tl.tuple,
    fixed: tl.tuple,
    DIM: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """On the same grid. Keys take `q`'s product, values `d_out`'s, and latents both."""
    spans = (DIM + SHAPE.span - 1) // SHAPE.span
    row_head, dim = (
        (tl.program_id(0) // spans).to(tl.int64),
        tl.program_id(0) % spans * SHAPE.span + tl.arange(0, SHAPE.span),
    )
    kv_head = row_head % SHAPE.kv_heads
    if q is not None:
        queries = load_heads(q, row_head, dim, SHAPE.dim, SHAPE)
    if d_out is not None:
        d_outs = load_heads(d_out, row_head, dim, SHAPE.value_dim, SHAPE)
    for first in range(0, slots[3], SHAPE.keys):
        index = first + tl.arange(0, SHAPE.keys)
        slot, live = listed_slots(slots, row_head // SHAPE.kv_heads, index, count)
        stored, acc = stored_at(row_head, index, slots[3], SHAPE), tl.full((SHAPE.keys, SHAPE.span), 0.0, tl.float32)
        if q is not None:
            acc = add_products(acc, tl.load(ds + stored, live[:, None], 0.0), queries)
        if d_out is not None:
            acc = add_products(acc, tl.load(p + stored, live[:, None], 0.0), d_outs)
        exponent, _ = _exponent(bounds[0] + slot * bounds[1] + kv_head * bounds[2], live, 0)
        rounded = tl.floor(acc * ((283 - exponent) << 23).to(tl.float32, bitcast=True)[:, None] + 0.5).to(tl.int32)
        place = (fixed[0] + slot * fixed[1] + kv_head * fixed[2])[:, None] + dim[None, :] * fixed[3]
        place = tl.multiple_of(place, [4, 4])  # or Triton 3.6 gives a lane four in a row, and visits a sector 4 times
        tl.atomic_add(place, rounded, live[:, None] & (dim < DIM)[None, :], sem="relaxed")


@triton.jit
def bwd_convert_kernel(
    bounds: tl.tuple, fixed: tl.tuple, sums: tl.tuple, count: tl.tensor, DIM: tl.constexpr, UNCOUNTED: tl.constexpr
) -> None:
    """Moves the listed keys' accumulators to their sums, and leaves zeros. The grid is (tiles of slots, KV heads)."""
    slot, kv_head = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16), tl.program_id(1).to(tl.int64)
    own = bounds[0] + slot * bounds[1] + kv_head * bounds[2]
    exponent, listed = _exponent(own, slot < count, UNCOUNTED)
    scale_back = tl.where(exponent == _NOT_FINITE, float("nan"), ((exponent - 29) << 23).to(tl.float32, bitcast=True))
    for first in range(0, DIM, 64):
        dim = first + tl.arange(0, 64)[None, :]
        inside = listed[:, None] & (dim < DIM)
        source = (fixed[0] + slot * fixed[1] + kv_head * fixed[2])[:, None] + dim * fixed[3]
        target = (sums[0] + slot * sums[1] + kv_head * sums[2])[:, None] + dim * sums[3]
        tl.store(target, tl.load(target, inside) + tl.load(source, inside).to(tl.float32) * scale_back[:, None], inside)
        tl.debug_barrier()  # another thread may store what this one has loaded
        tl.store(source, 0, inside)
    tl.store(own[:, None] + tl.arange(0, 2)[None, :], 0, listed[:, None])
