"""`prepare_queries`, with DeepSeek-V3.2's shapes on one GPU in eight."""

from collections.abc import Iterator

import torch

import keysieve as ks
from benchmarks.timing import BYTES, Calls, Case, require
from keysieve.ops.queries.reference import rotate

HEADS, INDEX_HEADS, ROPE, DIM = 16, 64, 64, 128


def case(rows: int) -> Case:
    q = torch.randn(rows, HEADS, DIM + ROPE, dtype=torch.bfloat16)
    index_q, weights = torch.randn(rows, INDEX_HEADS, DIM).bfloat16(), torch.randn(rows, INDEX_HEADS).bfloat16()
    positions, cos_sin, rope = torch.arange(rows), torch.randn(rows, ROPE).bfloat16(), q[..., DIM:]

    def run() -> tuple:
        return ks.prepare_queries(rope, index_q, weights, positions, cos_sin, power_of_two_scales=True)

    def check() -> None:
        rotated, codes, _ = run()
        wanted = ks.quantize_index_queries(
            rotate(index_q, positions, cos_sin, False), weights, power_of_two_scales=True
        )
        require(torch.equal(rotated, rotate(rope, positions, cos_sin, True).bfloat16()), "the rotated queries")
        require(torch.equal(codes.float(), wanted[0].float()), "the index queries")

    def vllm() -> Calls:
        from vllm.models.deepseek_v32.common.kernels import fused_q

        arguments = positions, rope, cos_sin, index_q, cos_sin, q[..., :DIM], torch.ones(1), weights, 1.0, 1.0
        return [lambda: fused_q(*arguments, quantize_mqa=False)]

    return Case(f"{rows} rows", [run], check, rows * (3 * INDEX_HEADS * DIM + 4 * HEADS * ROPE) / BYTES, {"vllm": vllm})


def cases() -> Iterator[Case]:
    return map(case, (1, 128, 8192))
