"""`select_tokens` over the paged FP8 cache."""

from collections.abc import Iterator

import torch

import keysieve as ks
from benchmarks.timing import (
    BYTES,
    FP8_FLOP,
    PAGE_SIZE,
    Calls,
    Case,
    each,
    filled,
    full_batch,
    require_within_limits,
    rotation,
)
from keysieve.cli.outcome import Outcome, check_selection

# requests, rows each, length, heads, k
DECODE = [
    (1, 1, 32768, 64, 2048), (1, 1, 131072, 64, 2048), (1, 1, 1048576, 64, 2048), (4, 2, 131072, 64, 2048),
    (16, 1, 32768, 64, 2048), (32, 1, 131072, 32, 2048), (64, 2, 32768, 64, 512), (128, 1, 8192, 64, 2048),
]  # fmt: skip
# cached tokens, new tokens, heads, k
PREFILL = [
    (0, 8192, 64, 2048), (80512, 305, 64, 2048), (61440, 4096, 64, 2048), (61440, 4096, 32, 2048),
    (13824, 4096, 64, 512), (900000, 1000, 64, 2048),
]  # fmt: skip


class Problem:
    def __init__(self, requests: int, new: int, length: int, heads: int, k: int, copies: range) -> None:
        rows, self.k, self.length = requests * new, k, length
        self.batch = full_batch(requests, length)
        self.caches = [filled(ks.IndexCache.empty(self.batch.page_table.numel(), PAGE_SIZE)) for _ in copies]
        self.q, self.weights = torch.randn(rows, heads, 128).to(torch.float8_e4m3fn), torch.randn(rows, heads)
        self.seen = torch.arange(length - new + 1, length + 1, dtype=torch.int32).repeat(requests, 1)
        self.out = ks.Selection(*torch.empty(2, rows, k, dtype=torch.int32))

    def run(self, cache: ks.IndexCache) -> None:
        ks.select_tokens(self.q, self.weights, cache, self.batch, self.k, out=self.out)

    def check(self) -> None:
        self.run(self.caches[0])
        found = Outcome("")
        check_selection(found, self.q, self.weights, self.caches[0], self.batch, self.out.positions)
        require_within_limits(found)

    def peers_decode(self) -> Calls:
        from sglang.kernels.ops.attention.dsv4 import topk
        from vllm.third_party import deep_gemm

        table, seen = self.batch.page_table, self.seen.flatten()
        q, row_table = self.q.unflatten(0, self.seen.shape), table.repeat_interleave(self.seen.shape[1], 0)
        work = deep_gemm.get_paged_mqa_logits_metadata(self.seen, PAGE_SIZE, deep_gemm.get_num_sms())
        plan = topk.plan_topk_v2(seen)

        def run(cache: ks.IndexCache) -> None:
            paged = (cache.buffer, self.weights, self.seen, table, work, self.length)
            scores = deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *paged)
            topk.topk_transform_paged_v2(scores, seen, row_table, self.out.slots, PAGE_SIZE, plan)

        return each(run, self.caches)

    def peers_prefill(self) -> Calls:
        """DeepGEMM's prefill takes contiguous keys. Gathering them is not timed."""
        from sglang.kernels.ops.attention.dsv4 import topk
        from vllm.third_party import deep_gemm

        pages = self.caches[0].buffer[self.batch.page_table[0]].flatten(1)
        keys = pages[:, : PAGE_SIZE * 128].reshape(-1, 128).view(torch.float8_e4m3fn)[: self.length]
        scales = pages[:, PAGE_SIZE * 128 :].flatten().view(torch.float32)[: self.length]
        ends, zeros = self.seen[0], torch.zeros_like(self.seen[0])

        def run() -> None:
            scores = deep_gemm.fp8_fp4_mqa_logits(
                (self.q, None), (keys, scales), self.weights, zeros, ends, self.length
            )
            topk.topk_transform_ragged_v2(scores, ends, out_offsets=zeros, out_indices=self.out.positions)

        return [run]


def decode_case(requests: int, new: int, length: int, heads: int, k: int) -> Case:
    bytes_read = 132 * requests * length
    problem = Problem(requests, new, length, heads, k, rotation(bytes_read))
    name, calls = f"decode {requests}x{new}x{length} h={heads} k={k}", each(problem.run, problem.caches)
    return Case(name, calls, problem.check, bytes_read / BYTES, {"deepgemm+sglang": problem.peers_decode})


def prefill_case(cached: int, new: int, heads: int, k: int) -> Case:
    problem = Problem(1, new, cached + new, heads, k, range(1))
    name, calls = f"prefill {cached}+{new} h={heads} k={k}", each(problem.run, problem.caches)
    floor = 2 * heads * 128 * int(problem.seen.sum()) / FP8_FLOP
    return Case(name, calls, problem.check, floor, {"deepgemm+sglang": problem.peers_prefill})


def cases() -> Iterator[Case]:
    yield from (decode_case(*shape) for shape in DECODE)
    yield from (prefill_case(*shape) for shape in PREFILL)
