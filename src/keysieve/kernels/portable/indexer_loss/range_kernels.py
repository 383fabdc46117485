"""The indexer's loss over ranges of keys, in tiles of rows and keys. With S = index_q · index_key for each index head:

    range_target_kernel:  T = log Σ over heads of exp(scale · q · key - lse)
    range_scores_kernel:  I = Σ over index heads of weight · relu(S). Then a tile's part of KL(softmax T ‖ softmax I),
                          or in the backward pass dI = d_loss · (softmax I - softmax T), in bf16
    range_bwd_dq_kernel:  G = (dI where S > 0) K, d_index_q = weight · G, d_weight = index_q · G
    range_bwd_dk_kernel:  dK = (dI · weight where S > 0)ᵀ index_q, for a chunk of rows

Without `SHAPE.relu`, S counts whatever its sign. Row r has the columns [ranges[r, 0], ranges[r, 1]) of a pass' list of
keys. Both axes are padded to whole tiles, with rows that have no columns and keys that are dead. Queries, T and dI come
as a pointer and strides. `index_keys` is a contiguous copy in which all values are finite, as 0 × NaN would reach rows
that do not see a key. A key's bias is NaN if it was not finite, -inf if it is dead, and otherwise 0.
"""

import triton
import triton.language as tl

from keysieve.kernels.portable.attention_bwd.sparse_kernels import gather
from keysieve.kernels.portable.softmax import LN_2, LOG2_E, logsumexp


@triton.jit
def _own_tile(ranges: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """On a grid of (tiles of keys, tiles of rows): its rows and columns, the ranges, and whether any meets it."""
    row, first = tl.program_id(1) * SHAPE.rows + tl.arange(0, SHAPE.rows), tl.program_id(0) * SHAPE.keys
    start, end = tl.load(ranges + 2 * row), tl.load(ranges + 2 * row + 1)
    is_used = tl.max(((start < first + SHAPE.keys) & (end > first)).to(tl.int32)) > 0
    return row.to(tl.int64), first + tl.arange(0, SHAPE.keys), start, end, is_used


@triton.jit
def _visible(column: tl.tensor, live: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    return live[None, :] & (column[None, :] >= start[:, None]) & (column[None, :] < end[:, None])


@triton.jit
def _load_queries(
    q: tl.tuple, row: tl.tensor, head: tl.tensor, real: tl.tensor, dim: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    starts = q[0] + row * q[1] + tl.cast(head, tl.int64) * q[2]
    return tl.load(starts[:, None] + dim.to(tl.int64)[None, :] * q[3], real[:, None] & (dim < DIM)[None, :], 0.0)


@triton.jit
def _load_rows(matrix: tl.tensor, row: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    dim = tl.arange(0, SHAPE.dim_block)[None, :]
    return tl.load(matrix + row[:, None] * SHAPE.dim + dim, dim < SHAPE.dim, 0.0)


@triton.jit
def add_head(row_max: tl.tensor, acc: tl.tensor, logits: tl.tensor) -> tl.tuple:
    """Sums 2^logit over heads as an online softmax sums its tiles, since their mass on these keys may underflow."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    safe_max = tl.where(new_max == float("-inf"), 0.0, new_max)
    return new_max, acc * tl.exp2(row_max - safe_max)[:, None] + tl.exp2(logits - safe_max[:, None])


@triton.jit
def range_target_kernel(
    q: tl.tuple,
    keys: tl.tuple,
    slots: tl.tensor,
    ranges: tl.tensor,
    scale: tl.tensor,
    lse: tl.tuple,
    out: tl.tuple,
    SHAPE: tl.constexpr,
) -> None:
    """Gives T where a row sees a key. Without `lse`, it gives each used tile's part of that, [rows, tiles × heads]."""
    row, column, start, end, is_used = _own_tile(ranges, SHAPE)
    if not is_used:
        return
    slot = tl.load(slots + column)
    visible, chunks = _visible(column, slot >= 0, start, end), (SHAPE.dim + SHAPE.dim_block - 1) // SHAPE.dim_block
    row_max, acc = tl.full(row.shape, float("-inf"), tl.float32), tl.full(visible.shape, 0.0, tl.float32)
    products = tl.zeros_like(acc)
    for step in range(SHAPE.heads * chunks):
        head, dim = step // chunks, step % chunks * SHAPE.dim_block + tl.arange(0, SHAPE.dim_block)
        tile = gather(keys, slot, slot >= 0, tl.cast(head // SHAPE.group, tl.int64), dim, SHAPE.dim, SHAPE.page_size)
        products = tl.dot(_load_queries(q, row, head, end > 0, dim, SHAPE.dim), tl.trans(tile), products)
        if SHAPE.dim <= SHAPE.dim_block or step % chunks == chunks - 1:
            if lse is None:
                part = logsumexp(tl.where(visible, products * scale, float("-inf")), 1)
                tl.store(out[0] + row * out[1] + tl.program_id(0) * SHAPE.heads + head, part)
            else:
                total = tl.load(lse[0] + row * lse[1] + head * lse[2], end > 0, 0.0) * LOG2_E
                logits = tl.where(visible, products * (scale * LOG2_E) - total[:, None], float("-inf"))
                row_max, acc = add_head(row_max, acc, logits)
            products = tl.zeros_like(acc)
    if lse is not None:
        tl.store(out[0] + row[:, None] * out[1] + column[None, :], (tl.log2(acc) + row_max[:, None]) * LN_2)


@triton.jit
def _softmax(logits: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.exp(logits - tl.where(total == float("-inf"), 0.0, total)[:, None])


@triton.jit
def range_scores_kernel(
    q: tl.tuple,
    weights: tl.tuple,
    index_keys: tl.tensor,
    biases: tl.tensor,
    ranges: tl.tensor,
    target: tl.tuple,
    stats: tl.tuple,
    out: tl.tuple,
    SHAPE: tl.constexpr,
) -> None:
    """Gives [rows, tiles × 3]: a used tile's divergence, and the logsumexp of its T and of its I.

    With `stats` [rows, 3], which are d_loss and those two for the whole row, it gives dI in every tile.
    """
    row, column, start, end, is_used = _own_tile(ranges, SHAPE)
    scores = tl.full((SHAPE.rows, SHAPE.keys), 0.0, tl.float32)
    if is_used:
        keys = tl.trans(_load_rows(index_keys, column, SHAPE))
        for head in range(SHAPE.heads):
            products = tl.dot(_load_queries(q, row, head, end > 0, tl.arange(0, SHAPE.dim_block), SHAPE.dim), keys)
            if SHAPE.relu:
                products = tl.maximum(products, 0.0, tl.PropagateNan.ALL)
            weight = tl.load(weights[0] + row * weights[1] + head * weights[2], end > 0, 0.0)
            scores += weight.to(tl.float32)[:, None] * products

        bias = tl.load(biases + column)
        visible = _visible(column, bias != float("-inf"), start, end)
        scores = tl.where(visible, scores + bias[None, :], float("-inf"))
        logs = tl.where(visible, tl.load(target[0] + row[:, None] * target[1] + column[None, :]), float("-inf"))
        if stats is None:
            target_total, student_total = logsumexp(logs, 1), logsumexp(scores, 1)
            shares = _softmax(logs, target_total)
            ratios = (logs - target_total[:, None]) - (scores - student_total[:, None])
            part = out[0] + row * out[1] + 3 * tl.program_id(0)
            tl.store(part, tl.sum(tl.where(shares != 0, shares * ratios, 0.0), 1))
            tl.store(part + 1, target_total)
            tl.store(part + 2, student_total)
        else:
            own = stats[0] + row * stats[1]
            scores = _softmax(scores, tl.load(own + 2, end > 0, 0.0)) - _softmax(logs, tl.load(own + 1, end > 0, 0.0))
            scores = tl.where(visible, scores * tl.load(own, end > 0, 0.0)[:, None], 0.0)
    if stats is not None:
        tl.store(out[0] + row[:, None] * out[1] + column[None, :], scores)


@triton.jit
def _tile_rows(first: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Each is one index head of one of the rows from `first`.

    The gradients' kernels take contiguous copies of `q` and `weights` with one entry for each, which is zero in a
    padded head and in a row without keys.
    """
    return tl.cast(first, tl.int64) * SHAPE.head_block + tl.arange(0, SHAPE.rows * SHAPE.tile_heads)


@triton.jit
def _for_each_head(d_scores: tl.tuple, first: tl.tensor, column: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """dI as fp32 [tile rows, keys]."""
    row = (first + tl.arange(0, SHAPE.rows)).to(tl.int64)
    own = tl.load(d_scores[0] + row[:, None, None] * d_scores[1] + column[None, None, :]).to(tl.float32)
    return own.broadcast_to(SHAPE.rows, SHAPE.tile_heads, SHAPE.keys).reshape(SHAPE.rows * SHAPE.tile_heads, SHAPE.keys)


@triton.jit
def range_bwd_dq_kernel(
    q: tl.tensor,
    weights: tl.tensor,
    index_keys: tl.tensor,
    ranges: tl.tensor,
    d_scores: tl.tuple,
    rows: tl.tensor,
    d_q: tl.tuple,
    d_weights: tl.tuple,
    SHAPE: tl.constexpr,
) -> None:
    """The grid is (tiles of rows, tiles of heads), from the last rows, which in a prompt have the most keys."""
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * SHAPE.rows
    m = _tile_rows(first, SHAPE)
    if SHAPE.tile_heads < SHAPE.head_block:
        m += tl.program_id(1) * SHAPE.tile_heads
    row, head, queries = m // SHAPE.head_block, m % SHAPE.head_block, _load_rows(q, m, SHAPE)
    start, end = tl.load(ranges + 2 * row), tl.load(ranges + 2 * row + 1)
    latest = tl.max(end)
    acc = tl.full(queries.shape, 0.0, tl.float32)
    for tile in range(tl.min(tl.where(end > 0, start, latest)) // SHAPE.keys, tl.cdiv(latest, SHAPE.keys)):
        column = tile * SHAPE.keys + tl.arange(0, SHAPE.keys)
        keys, ds = _load_rows(index_keys, column, SHAPE), _for_each_head(d_scores, first, column, SHAPE)
        if SHAPE.relu:
            ds = tl.where(tl.dot(queries, tl.trans(keys)) > 0, ds, ds * 0.0)  # a NaN stays
        acc = tl.dot(ds.to(keys.dtype), keys, acc)

    exists, dim = (row < rows) & (head < SHAPE.heads), tl.arange(0, SHAPE.dim_block)[None, :]
    tl.store(d_weights[0] + row * d_weights[1] + head, tl.sum(acc * queries.to(tl.float32), 1), exists)
    starts = d_q[0] + row * d_q[1] + head * d_q[2]
    tl.store(starts[:, None] + dim, acc * tl.load(weights + m)[:, None], exists[:, None] & (dim < SHAPE.dim))


@triton.jit
def range_bwd_dk_kernel(
    q: tl.tensor,
    weights: tl.tensor,
    index_keys: tl.tensor,
    ranges: tl.tensor,
    d_scores: tl.tuple,
    padded_rows: tl.tensor,
    d_keys: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The grid is (tiles of keys, chunks of rows), and `d_keys` is [chunks, keys, dim]."""
    row, begins = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK), tl.program_id(0) * SHAPE.keys
    start, end = tl.load(ranges + 2 * row, row < padded_rows, 0), tl.load(ranges + 2 * row + 1, row < padded_rows, 0)
    meets, column = (start < begins + SHAPE.keys) & (end > begins), begins + tl.arange(0, SHAPE.keys)
    keys = _load_rows(index_keys, column, SHAPE)
    acc = tl.full(keys.shape, 0.0, tl.float32)
    earliest, latest = tl.min(tl.where(meets, row, padded_rows)), tl.max(tl.where(meets, row + 1, 0))
    for tile in range(earliest // SHAPE.rows, tl.cdiv(latest, SHAPE.rows)):
        m = _tile_rows(tile * SHAPE.rows, SHAPE)
        queries, weight = _load_rows(q, m, SHAPE), tl.load(weights + m)
        ds = tl.trans(_for_each_head(d_scores, tile * SHAPE.rows, column, SHAPE)) * weight[None, :]
        if SHAPE.relu:
            ds = tl.where(tl.dot(keys, tl.trans(queries)) <= 0, 0.0, ds)
        acc = tl.dot(ds.to(keys.dtype), queries, acc)

    place = tl.program_id(1).to(tl.int64) * tl.num_programs(0) * SHAPE.keys + column
    dim = tl.arange(0, SHAPE.dim_block)[None, :]
    tl.store(d_keys + place[:, None] * SHAPE.dim + dim, acc, dim < SHAPE.dim)
