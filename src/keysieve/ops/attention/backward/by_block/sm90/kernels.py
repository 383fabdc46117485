"""What follows by_key.cu."""

import triton
import triton.language as tl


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
