"""Attention over a list of slots, for one split of one row's keys."""

import triton
import triton.language as tl

from keysieve.kernels.portable.attention_fwd.core import (
    attend_tile,
    empty_softmax,
    load_queries,
    normalise,
    store_values,
)
from keysieve.kernels.portable.softmax import LOG2_E


@triton.jit
def _accumulate(
    state: tl.tuple,
    query: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    lists: tl.tuple,
    row: tl.tensor,
    kv_head: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    scale: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Adds tiles [first, last) of a source to the running softmax."""
    slots, row_stride, column_stride, width, slot_count = lists
    scale *= keys[5]
    slots += row * row_stride
    for start in range(first * SHAPE.keys, tl.minimum(last * SHAPE.keys, width), SHAPE.keys):
        index = start + tl.arange(0, SHAPE.keys)
        slot = tl.load(slots + index.to(tl.int64) * column_stride, index < width, -1)
        live = (slot >= 0) & (slot < slot_count)
        slot = slot.to(tl.uint32)
        page, token = (slot // PAGE_SIZE).to(tl.int64), (slot % PAGE_SIZE).to(tl.int32)
        state = attend_tile(state, query, keys, values, page, token, kv_head, live, None, scale, SHAPE)
    return state


@triton.jit
def sparse_attention_kernel(
    q: tl.tensor,
    q_strides: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    lists: tl.tuple,
    extra_keys: tl.tuple,
    extra_values: tl.tuple,
    extra_lists: tl.tuple,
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
    EXTRA_PAGE_SIZE: tl.constexpr,
) -> None:
    """The grid is (rows × KV heads × head blocks, splits), and `out` and `lse` have a leading split axis.

    The extra source's tiles follow the first source's. Picks come as (slots, two strides, k, slots in the cache).
    """
    blocks = (SHAPE.group + SHAPE.head_block - 1) // SHAPE.head_block
    program, split = tl.program_id(0), tl.program_id(1)
    row, kv_head = (program // blocks // SHAPE.kv_heads).to(tl.int64), (program // blocks % SHAPE.kv_heads).to(tl.int64)
    member = program % blocks * SHAPE.head_block + tl.arange(0, SHAPE.head_block)
    head, real = kv_head * SHAPE.group + member, member < SHAPE.group

    query, state = load_queries(q, q_strides, row, head, real, SHAPE), empty_softmax(real, SHAPE)
    first = split * steps
    scale *= LOG2_E
    state = _accumulate(state, query, keys, values, lists, row, kv_head, first, first + steps, scale, PAGE_SIZE, SHAPE)
    if extra_keys is not None:
        first -= tl.cdiv(lists[3], SHAPE.keys)
        state = _accumulate(
            state,
            query,
            extra_keys,
            extra_values,
            extra_lists,
            row,
            kv_head,
            tl.maximum(first, 0),
            first + steps,
            scale,
            EXTRA_PAGE_SIZE,
            SHAPE,
        )

    factor, row_lse = normalise(state, sinks, sink_stride, head, real)
    part = split.to(tl.int64)
    tl.store(lse + part * lse_strides[0] + row * lse_strides[1] + head * lse_strides[2], row_lse, real)
    out += part * out_strides[0] + row * out_strides[1] + head[:, None] * out_strides[2]
    store_values(out, out_strides[3], state, factor, real, SHAPE)
