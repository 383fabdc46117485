"""The online softmax of the Triton attention kernels, which differ only in how they find their keys. For each tile:

    S = scale · Q Kᵀ    m' = max(m, rowmax(S))    P = exp2(S - m')    alpha = exp2(m - m')
    l = alpha · l + rowsum(P)    acc = alpha · acc + P V        and at the end, O = acc / l

A key is `main` dims and then `tail` dims. A latent's value is `main`, with the tail if `tail_is_value`. The state
is (m, l, main acc, tail acc). Keys and values come as (pointer, four strides, scale): flat tuples, because Triton 3.6
loses the constants of nested ones inside loops.
"""

import triton
import triton.language as tl

from keysieve.formats import e4m3
from keysieve.formats.packed import scale_addresses
from keysieve.kernels.portable.softmax import LN_2, finish


@triton.jit
def _load_plain(
    tensor: tl.tuple,
    page: tl.tensor,
    token: tl.tensor,
    kv_head: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> tl.tensor:
    """Dims [FIRST, FIRST + COUNT) of a [pages, page_size, kv_heads, dim] tensor, padded with zeros to BLOCK."""
    base, page_stride, token_stride, head_stride, dim_stride, _ = tensor
    dim = tl.arange(0, BLOCK)[None, :]
    start = base + page * page_stride + token.to(tl.int64) * token_stride + kv_head * head_stride
    values = tl.load(start[:, None] + (FIRST + dim).to(tl.int64) * dim_stride, live[:, None] & (dim < COUNT), 0)
    if values.dtype == tl.uint8:
        values = e4m3.decode(values, NATIVE_FP8)
    return values


@triton.jit
def _load_values(
    values: tl.tuple, page: tl.tensor, token: tl.tensor, kv_head: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    return _load_plain(values, page, token, kv_head, live, 0, SHAPE.value_dim, SHAPE.value_block, SHAPE.native_fp8)


@triton.jit
def _load_packed(
    tensor: tl.tuple,
    page: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    LAYOUT: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The dequantised main part of a packed latent, and its tail, which is bf16 or else its last codes."""
    start = tensor[0] + page * tensor[1]
    record = start + token * LAYOUT.record
    dim = tl.arange(0, SHAPE.main_block)[None, :]
    codes = tl.load(record[:, None] + dim, live[:, None] & (dim < SHAPE.main), 0)
    group = tl.arange(0, SHAPE.main_block // LAYOUT.group)[None, :]
    addresses = scale_addresses(start[:, None], token[:, None], group, PAGE_SIZE, LAYOUT)
    scales = tl.load(addresses, live[:, None] & (group * LAYOUT.group < LAYOUT.quantized), 0)
    if LAYOUT.exponent_scales:
        scales = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    values = e4m3.decode(codes, SHAPE.native_fp8).to(tl.float32)
    values = values.reshape(SHAPE.keys, SHAPE.main_block // LAYOUT.group, LAYOUT.group) * scales[:, :, None]
    if LAYOUT.tail > 0:
        tail = (record + LAYOUT.tail_at).to(tl.pointer_type(tl.bfloat16))[:, None] + tl.arange(0, LAYOUT.tail)[None, :]
        main, tail = values.reshape(codes.shape), tl.load(tail, live[:, None], 0.0)
    else:
        last = tl.load(record[:, None] + SHAPE.main + tl.arange(0, SHAPE.tail)[None, :], live[:, None], 0)
        last_scale = tl.sum(tl.where(group == SHAPE.main // LAYOUT.group, scales, 0.0), 1)
        main, tail = (
            values.reshape(codes.shape),
            e4m3.decode(last, SHAPE.native_fp8).to(tl.float32) * last_scale[:, None],
        )
    return main, tail


@triton.jit
def load_queries(
    q: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    dim = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    starts = q + (row * strides[0] + head * strides[1])[:, None]
    return tl.load(starts + dim * strides[2], real[:, None] & (dim < DIM), 0.0)


@triton.jit
def empty_softmax(real: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """The state of a softmax over no keys."""
    tail_acc = 0.0
    if SHAPE.tail_is_value:
        tail_acc = tl.full((SHAPE.head_block, SHAPE.tail), 0.0, tl.float32)
    row_max, row_sum = tl.full(real.shape, float("-inf"), tl.float32), tl.zeros(real.shape, tl.float32)
    return row_max, row_sum, tl.full((SHAPE.head_block, SHAPE.value_block), 0.0, tl.float32), tail_acc


@triton.jit
def clear_not_finite(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Zeros in place of the NaNs and infinities of [keys, dims]; and NaN for each key that had one, or else 0."""
    finite = tl.abs(tile.to(tl.float32)) < float("inf")
    return tl.where(finite, tile, 0.0).to(tile.dtype), tl.sum(tl.where(finite, 0.0, float("nan")), 1)


@triton.jit
def any_not_finite(sums: tl.tensor) -> tl.tensor:
    return ~(tl.sum(tl.abs(sums)) < float("inf"))


@triton.jit
def attend_tile(
    state: tl.tuple,
    query: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    page: tl.tensor,
    token: tl.tensor,
    kv_head: tl.tensor,
    live: tl.tensor,
    allowed: tl.tensor,
    scale: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    LAYOUT: tl.constexpr,
    SHAPE: tl.constexpr,
    CAREFUL: tl.constexpr = False,
    UNSCALED: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds the `live` keys of a tile, which alone are read. `scale` makes the logits base 2.

    `allowed` [head_block, keys] says which of them each query sees, or is None if every query sees them all.
    A value that is not finite spoils every query, as 0 × NaN is NaN. If CAREFUL, it spoils those that see it, whole.
    UNSCALED promises that the values' scale is 1, which spares a second accumulator.
    """
    row_max, row_sum, main_acc, tail_acc = state
    q_main, q_tail = query
    if LAYOUT is not None:
        main, tail = _load_packed(keys, page, token, live, PAGE_SIZE, LAYOUT, SHAPE)
    else:
        main = _load_plain(keys, page, token, kv_head, live, 0, SHAPE.main, SHAPE.main_block, SHAPE.native_fp8)
        if SHAPE.tail > 0:
            tail = _load_plain(keys, page, token, kv_head, live, SHAPE.main, SHAPE.tail, SHAPE.tail, False)
    main = main.to(q_main.dtype)
    logits = tl.dot(q_main, tl.trans(main))
    if SHAPE.tail > 0:
        tail = tail.to(q_main.dtype)
        logits = tl.dot(q_tail, tl.trans(tail), logits)
    if CAREFUL:
        if values is None:
            main, marks = clear_not_finite(main)
        else:
            tile = _load_values(values, page, token, kv_head, live, SHAPE)
            tile, marks = clear_not_finite(tile)
        if SHAPE.tail_is_value:
            tail, more = clear_not_finite(tail)
            marks += more
        logits += marks[None, :]
    logits = tl.where(live[None, :] if allowed is None else allowed, logits * scale, float("-inf"))

    new_max = tl.maximum(row_max, tl.max(logits, 1))
    safe_max = tl.where(new_max == float("-inf"), 0.0, new_max)
    p, alpha = tl.exp2(logits - safe_max[:, None]), tl.exp2(row_max - safe_max)
    row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, 1)
    if values is None and LAYOUT is None and keys[0].dtype.element_ty == tl.uint8:
        p *= keys[5]  # a plain e4m3 latent's scale, for which bf16 has the range
    rounded = p.to(q_main.dtype)
    if values is None:
        main_acc = tl.dot(rounded, main, main_acc * alpha[:, None])
    else:
        if not CAREFUL:
            tile = _load_values(values, page, token, kv_head, live, SHAPE)
        if UNSCALED:
            main_acc = tl.dot(rounded, tile, main_acc * alpha[:, None])
        else:
            main_acc = main_acc * alpha[:, None] + tl.dot(rounded, tile.to(q_main.dtype)) * values[5]
    if SHAPE.tail_is_value:
        tail_acc = tl.dot(rounded, tail, tail_acc * alpha[:, None])
    return row_max, row_sum, main_acc, tail_acc


@triton.jit
def normalise(
    state: tl.tuple, sinks: tl.tensor, sink_stride: tl.tensor, head: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that turns the state's sums into the output, and the natural lse."""
    sink = tl.full(head.shape, float("-inf"), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head * sink_stride, real, 0.0).to(tl.float32)
    factor, row_lse = finish(state[0] * LN_2, state[1], sink)
    return factor, row_lse


@triton.jit
def store_values(
    out: tl.tensor, dim_stride: tl.tensor, state: tl.tuple, factor: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr
) -> None:
    dim = tl.arange(0, SHAPE.value_block).to(tl.int64)[None, :]
    tl.store(out + dim * dim_stride, state[2] * factor[:, None], real[:, None] & (dim < SHAPE.value_dim))
    if SHAPE.tail_is_value:
        tail_dim = SHAPE.main + tl.arange(0, SHAPE.tail).to(tl.int64)[None, :]
        tl.store(out + tail_dim * dim_stride, state[3] * factor[:, None], real[:, None])
