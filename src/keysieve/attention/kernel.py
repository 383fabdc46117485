"""Attention over a list of slots, for one split of one row's keys."""

import triton
import triton.language as tl

from keysieve.attention.softmax import finish
from keysieve.caches.packed import scale_addresses
from keysieve.runtime import e4m3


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
def _load_packed(
    tensor: tl.tuple,
    page: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    LAYOUT: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The dequantised e4m3 part of a packed latent, and its bf16 tail."""
    start = tensor[0] + page * tensor[1]
    record = start + token * LAYOUT.record
    dim = tl.arange(0, SHAPE.main_block)[None, :]
    codes = tl.load(record[:, None] + dim, live[:, None] & (dim < LAYOUT.quantized), 0)
    group = tl.arange(0, SHAPE.main_block // LAYOUT.group)[None, :]
    addresses = scale_addresses(start[:, None], token[:, None], group, PAGE_SIZE, LAYOUT)
    scales = tl.load(addresses, live[:, None] & (group * LAYOUT.group < LAYOUT.quantized), 0)
    if LAYOUT.exponent_scales:
        scales = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    values = e4m3.decode(codes, SHAPE.native_fp8).to(tl.float32)
    values = values.reshape(SHAPE.keys, SHAPE.main_block // LAYOUT.group, LAYOUT.group) * scales[:, :, None]
    tail = (record + LAYOUT.tail_at).to(tl.pointer_type(tl.bfloat16))[:, None] + tl.arange(0, LAYOUT.tail)[None, :]
    return values.reshape(codes.shape), tl.load(tail, live[:, None], 0.0)


@triton.jit
def _accumulate(
    state: tl.tuple,
    query: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    picks: tl.tuple,
    row: tl.tensor,
    kv_head: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    scale: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    LAYOUT: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds tiles [first, last) of a source to the running softmax, whose logits are in base 2."""
    top, total, main_sum, tail_sum = state
    q_main, q_tail = query
    slots, row_stride, column_stride, width, slot_count = picks
    scale *= keys[5]
    slots += row * row_stride
    for start in range(first * SHAPE.keys, tl.minimum(last * SHAPE.keys, width), SHAPE.keys):
        index = start + tl.arange(0, SHAPE.keys)
        slot = tl.load(slots + index.to(tl.int64) * column_stride, index < width, -1)
        live = (slot >= 0) & (slot < slot_count)
        slot = slot.to(tl.uint32)
        page, token = (slot // PAGE_SIZE).to(tl.int64), (slot % PAGE_SIZE).to(tl.int32)
        if LAYOUT is not None:
            main, tail = _load_packed(keys, page, token, live, PAGE_SIZE, LAYOUT, SHAPE)
        else:
            main = _load_plain(keys, page, token, kv_head, live, 0, SHAPE.main, SHAPE.main_block, SHAPE.native_fp8)
            if SHAPE.tail > 0:
                tail = _load_plain(keys, page, token, kv_head, live, SHAPE.main, SHAPE.tail, SHAPE.tail, False)
        main = main.to(q_main.dtype)
        logits = tl.dot(q_main, tl.trans(main))
        if SHAPE.tail > 0:
            logits = tl.dot(q_tail, tl.trans(tail), logits)
        logits = tl.where(live[None, :], logits * scale, float("-inf"))

        new_top = tl.maximum(top, tl.max(logits, 1))
        anchor = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, decay = tl.exp2(logits - anchor[:, None]), tl.exp2(top - anchor)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        rounded = weights.to(q_main.dtype)
        if values is None:
            main_sum = tl.dot(rounded, main, main_sum * decay[:, None])
        else:
            tile = _load_plain(
                values, page, token, kv_head, live, 0, SHAPE.value_dim, SHAPE.value_block, SHAPE.native_fp8
            )
            main_sum = main_sum * decay[:, None] + tl.dot(rounded, tile.to(q_main.dtype)) * values[5]
        if SHAPE.tail_is_value:
            tail_sum = tl.dot(rounded, tail, tail_sum * decay[:, None])
    return top, total, main_sum, tail_sum


@triton.jit
def attention_kernel(
    q: tl.tensor,
    q_strides: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    picks: tl.tuple,
    extra_keys: tl.tuple,
    extra_values: tl.tuple,
    extra_picks: tl.tuple,
    sinks: tl.tensor,
    sink_stride: tl.tensor,
    scale: tl.tensor,
    steps: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    lse: tl.tensor,
    lse_strides: tl.tuple,
    SHAPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LAYOUT: tl.constexpr,
    EXTRA_PAGE_SIZE: tl.constexpr,
    EXTRA_LAYOUT: tl.constexpr,
) -> None:
    """The grid is (rows × KV heads × head blocks, splits), and `out` and `lse` have a leading split axis.

    A key is `main` dims and then `tail` dims. A latent's value is its main part, with the tail if
    `tail_is_value`; a KV cache has values of its own. The extra source's tiles follow the first source's.
    Keys and values come as (pointer, four strides, scale), and picks as (slots, two strides, k, slots in the cache):
    flat tuples, because Triton 3.6 loses the constants of nested ones inside loops.
    """
    blocks = (SHAPE.group + SHAPE.head_block - 1) // SHAPE.head_block
    program, split = tl.program_id(0), tl.program_id(1)
    row, kv_head = (program // blocks // SHAPE.kv_heads).to(tl.int64), (program // blocks % SHAPE.kv_heads).to(tl.int64)
    member = program % blocks * SHAPE.head_block + tl.arange(0, SHAPE.head_block)
    head, real = kv_head * SHAPE.group + member, member < SHAPE.group

    q += row * q_strides[0] + head[:, None] * q_strides[1]
    dim = tl.arange(0, SHAPE.main_block).to(tl.int64)[None, :]
    q_main = tl.load(q + dim * q_strides[2], real[:, None] & (dim < SHAPE.main), 0.0)
    q_tail, tail_sum = 0.0, 0.0
    if SHAPE.tail > 0:
        tail_dim = SHAPE.main + tl.arange(0, SHAPE.tail).to(tl.int64)[None, :]
        q_tail = tl.load(q + tail_dim * q_strides[2], real[:, None], 0.0)
    if SHAPE.tail_is_value:
        tail_sum = tl.full((SHAPE.head_block, SHAPE.tail), 0.0, tl.float32)

    state = (
        tl.full(head.shape, float("-inf"), tl.float32),
        tl.zeros(head.shape, tl.float32),
        tl.full((SHAPE.head_block, SHAPE.value_block), 0.0, tl.float32),
        tail_sum,
    )
    query, first = (q_main, q_tail), split * steps
    scale *= 1.4426950408889634
    state = _accumulate(
        state, query, keys, values, picks, row, kv_head, first, first + steps, scale, PAGE_SIZE, LAYOUT, SHAPE
    )
    if extra_keys is not None:
        first -= tl.cdiv(picks[3], SHAPE.keys)
        state = _accumulate(
            state, query, extra_keys, extra_values, extra_picks, row, kv_head, tl.maximum(first, 0), first + steps,
            scale, EXTRA_PAGE_SIZE, EXTRA_LAYOUT, SHAPE,
        )  # fmt: skip
    top, total, main_sum, tail_sum = state

    sink = tl.full(head.shape, float("-inf"), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head * sink_stride, real, 0.0).to(tl.float32)
    factor, log_total = finish(top * 0.6931471805599453, total, sink)
    part = split.to(tl.int64)
    tl.store(lse + part * lse_strides[0] + row * lse_strides[1] + head * lse_strides[2], log_total, real)
    out += part * out_strides[0] + row * out_strides[1] + head[:, None] * out_strides[2]
    dim = tl.arange(0, SHAPE.value_block).to(tl.int64)[None, :]
    tl.store(out + dim * out_strides[3], main_sum * factor[:, None], real[:, None] & (dim < SHAPE.value_dim))
    if SHAPE.tail_is_value:
        tl.store(out + tail_dim * out_strides[3], tail_sum * factor[:, None], real[:, None])
