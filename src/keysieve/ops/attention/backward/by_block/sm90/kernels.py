"""What goes before and after by_key.cu."""

import triton
import triton.language as tl

from keysieve.ops.merge.softmax import LOG2_E


@triton.jit
def facts_kernel(
    out: tl.tuple,
    d_out: tl.tensor,
    lse: tl.tuple,
    d_lse: tl.tuple,
    seen: tl.tensor,
    facts: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """The grid is (rows, tiles of 16 heads). A head's fourth fact is not used."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * 16 + tl.arange(0, 16)
    at, real = row * HEADS + head, head < HEADS
    delta = -tl.load(d_lse[0] + row * d_lse[1] + head * d_lse[2], real)
    for first in tl.static_range(0, DIM, 128):
        dim = first + tl.arange(0, 128)[None, :]
        inside = real[:, None] & (dim < DIM)
        own = tl.load(out[0] + row * out[1] + head[:, None] * out[2] + dim * out[3], inside, 0.0).to(tl.float32)
        delta += tl.sum(own * tl.load(d_out + at[:, None] * DIM + dim, inside, 0.0).to(tl.float32), 1)
    total = tl.load(lse[0] + row * lse[1] + head * lse[2], real)
    tl.store(facts + 4 * at, tl.where(total == float("-inf"), 0.0, total * LOG2_E), real)
    tl.store(facts + 4 * at + 1, delta, real)
    tl.store(facts + 4 * at + 2, tl.load(seen + row), real)


@triton.jit
def sum_picks_kernel(
    d_queries: tl.tensor, blocks: tl.tensor, k: tl.tensor, d_q: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """On a grid of (rows × KV heads, runs of 1,024 values). An unseen one of `blocks` is -1."""
    line, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    sums = tl.full((1024,), 0.0, tl.float32)
    for column in tl.range(k, loop_unroll_factor=4):
        inside = index < tl.where(tl.load(blocks + line * k + column) >= 0, WIDTH, 0)
        sums += tl.load(d_queries + (line * k + column) * WIDTH + index, inside, 0.0).to(tl.float32)
    tl.store(d_q + line * WIDTH + index, sums, index < WIDTH)
