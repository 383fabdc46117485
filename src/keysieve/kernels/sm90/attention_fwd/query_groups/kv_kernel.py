"""Attention of one query group to its union, for one KV head of a `KVCache`. index_union.cu gives the inputs."""

import triton
import triton.language as tl

from keysieve.kernels.portable.attention_fwd.core import (
    any_not_finite,
    attend_tile,
    empty_softmax,
    load_queries,
    normalise,
    store_values,
)
from keysieve.kernels.portable.softmax import LOG2_E


@triton.jit
def attention_by_group_kernel(
    q: tl.tensor,
    q_strides: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    unions: tl.tuple,
    masks: tl.tuple,
    statuses: tl.tensor,
    sinks: tl.tensor,
    sink_stride: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    lse: tl.tensor,
    lse_strides: tl.tuple,
    SHAPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    Q_GROUP: tl.constexpr,
    MASKS: tl.constexpr,
) -> None:
    """The grid is (query groups, KV heads), so that L2 holds one head's keys at a time. A `GroupStatus` is four words.

    A result that is not finite may come from a neighbour's key, as 0 × NaN is NaN. The rows are then left to be redone.
    """
    q_group, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    status = statuses + 4 * q_group
    size = tl.load(status)
    if size == 0:
        return
    m, column, each = tl.arange(0, SHAPE.head_block), tl.arange(0, SHAPE.keys), SHAPE.head_block // Q_GROUP
    row, head, real = q_group * Q_GROUP + m // each, kv_head * SHAPE.group + m % each, m % each < SHAPE.group
    query = load_queries(q, q_strides, row, head, real, SHAPE)
    slots, words = unions[0] + q_group * unions[1], masks[0] + q_group * masks[1] + 2 * (m * MASKS // SHAPE.head_block)
    state = empty_softmax(real, SHAPE)
    scale *= LOG2_E
    for tile in range(size // SHAPE.keys):
        slot = tl.load(slots + tile * SHAPE.keys + column)
        word = tl.load(words + 2 * MASKS * (tile // 2) + tile % 2)
        allowed = word[:, None] & (1 << column)[None, :] != 0
        page, token = (slot.to(tl.uint32) // PAGE_SIZE).to(tl.int64), (slot.to(tl.uint32) % PAGE_SIZE).to(tl.int32)
        state = attend_tile(
            state, query, keys, values, page, token, kv_head, slot >= 0, allowed, scale, SHAPE, UNSCALED=True
        )

    if any_not_finite(state[2]):
        tl.store(status + 2, 0)
    factor, row_lse = normalise(state, sinks, sink_stride, head, real)
    tl.store(lse + row * lse_strides[1] + head * lse_strides[2], row_lse, real)
    store_values(
        out + (row * out_strides[1] + head * out_strides[2])[:, None], out_strides[3], state, factor, real, SHAPE
    )
