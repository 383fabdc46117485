"""`select_tokens` over the paged FP8 cache."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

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
    require_within_limits,
    rotation,
    shuffled_table,
    under,
)
from keysieve.kernels.sm90.fused_select import plan as fused
from keysieve.kernels.sm90.pruning import plan as pruning
from keysieve.runtime.sizes import ceil_div
from keysieve.testing.outcome import Outcome, check_selection, elapsed
from keysieve.testing.trace_file import Trace, load_trace

# requests, rows each, length, heads, k
DECODE = [
    (1, 1, 32768, 64, 2048),
    (1, 1, 131072, 64, 2048),
    (1, 1, 1048576, 64, 2048),
    (4, 2, 131072, 64, 2048),
    (16, 1, 32768, 64, 2048),
    (32, 1, 131072, 32, 2048),
    (64, 2, 32768, 64, 512),
    (128, 1, 8192, 64, 2048),
]
# cached tokens, new tokens, heads, k
PREFILL = [
    (0, 8192, 64, 2048),
    (80512, 305, 64, 2048),
    (61440, 4096, 64, 2048),
    (61440, 4096, 32, 2048),
    (13824, 4096, 64, 512),
    (900000, 1000, 64, 2048),
]
# requests, rows each, length. 64 rows are the fewest whose scores could outgrow the scratch.
CAPACITY = [
    (1, 1, 8192),
    (32, 1, 8192),
    (64, 1, 8192),
    (16, 4, 8192),
    (128, 1, 8192),
    (512, 1, 8192),
    (64, 1, 131072),
    (1, 64, 8192),
    (1, 512, 8192),
    (1, 8192, 8192),
    (1, 4096, 32768),
    (1, 4096, 65536),
]
# cached tokens, new tokens, heads, and whether the keys are bf16
PRUNING = [
    *((cached, 4096, heads, False) for heads in (64, 32) for cached in (61440, 126976, 258048)),
    *((cached, 4096, 16, False) for cached in (126976, 258048)),
    (900000, 1000, 64, False),
    *((cached, 4096, heads, True) for heads in (64, 32) for cached in (61440, 258048)),
]
PROMPTS = (1 << 17, 1 << 18, 1 << 20)
GATING = [(61440, 4096), (126976, 4096), (900000, 1000), (1048576, 8192)]  # cached tokens, new tokens


Edit = Callable[[torch.Tensor], None]


def _unedited(scores: torch.Tensor) -> None:
    pass


class Problem:
    def __init__(
        self, requests: int, new: int, length: int, heads: int, k: int, copies: range, compression: int = 1
    ) -> None:
        rows, self.k, self.length = requests * new, k, length // compression
        lengths = torch.full((requests,), length, dtype=torch.int32)
        self.batch = ks.Batch(shuffled_table(requests, self.length), lengths, compression=compression)
        first = filled(ks.IndexCache.empty(self.batch.page_table.numel(), PAGE_SIZE))
        self.caches = [ks.IndexCache(first.buffer.clone()) for _ in copies]
        self.q, self.weights = torch.randn(rows, heads, 128).to(torch.float8_e4m3fn), torch.randn(rows, heads)
        self.seen = torch.arange(length - new + 1, length + 1, dtype=torch.int32).repeat(requests, 1) // compression
        self.out = ks.Selection(*torch.empty(2, rows, k, dtype=torch.int32))

    def follow(self, trace: Trace) -> None:
        """Takes the trace's keys, tiled along each request with a tenth of their spread as noise, and its queries."""
        positions = torch.arange(self.length)
        for pages in self.batch.page_table:
            keys = trace.index_k[positions % len(trace.index_k)]
            noisy = keys + 0.1 * trace.index_k.std() * torch.randn_like(keys)
            self.caches[0].write(pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE, noisy)
        for cache in self.caches[1:]:
            cache.buffer.copy_(self.caches[0].buffer)
        rows, heads, _ = self.q.shape
        picked = torch.arange(rows)[:, None] + torch.arange(
            ceil_div(heads, trace.index_q.shape[1])
        )  # neighbours fill 64 heads
        queries = (part[picked % len(part)].flatten(1, 2) for part in (trace.index_q, trace.index_weights))
        q, weights = (part[:, :heads] for part in queries)
        self.q, self.weights = (
            (q.bfloat16(), weights.float()) if self.q.dtype == torch.bfloat16 else ks.quantize_index_queries(q, weights)
        )

    def in_bf16(self) -> "Problem":
        wide, pages = copy.copy(self), self.batch.page_table.numel()
        first = filled(ks.IndexCache.empty(pages, PAGE_SIZE, dtype=torch.bfloat16))
        wide.q = torch.randn(self.q.shape, dtype=torch.bfloat16)
        wide.caches = [ks.IndexCache(first.buffer.clone()) for _ in self.caches]
        return wide

    def run(self, cache: ks.IndexCache) -> None:
        ks.select_tokens(self.q, self.weights, cache, self.batch, self.k, out=self.out)

    def check(self) -> None:
        self.run(self.caches[0])
        found = Outcome("")
        check_selection(found, self.q, self.weights, self.caches[0], self.batch, self.out.positions)
        require_within_limits(found)

    def peers(self, edit: Edit = _unedited) -> Calls:
        """`edit` changes the scores before the selection."""
        return self.peers_decode(edit) if len(self.q) == self.batch.requests else self.peers_prefill(edit)

    def peers_decode(self, edit: Edit = _unedited) -> Calls:
        from sglang.kernels.ops.attention.dsv4 import topk
        from vllm.third_party import deep_gemm

        table, seen = self.batch.page_table, self.seen.flatten()
        q, row_table = self.q.unflatten(0, self.seen.shape), table.repeat_interleave(self.seen.shape[1], 0)
        work = deep_gemm.get_paged_mqa_logits_metadata(self.seen, PAGE_SIZE, deep_gemm.get_num_sms())
        plan = topk.plan_topk_v2(seen)

        def run(cache: ks.IndexCache) -> None:
            paged = (cache.buffer, self.weights, self.seen, table, work, self.length)
            scores = deep_gemm.fp8_fp4_paged_mqa_logits((q, None), *paged)
            edit(scores)
            topk.topk_transform_paged_v2(scores, seen, row_table, self.out.slots, PAGE_SIZE, plan)

        return each(run, self.caches)

    def peers_prefill(self, edit: Edit = _unedited) -> Calls:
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
            edit(scores)
            topk.topk_transform_ragged_v2(scores, ends, out_offsets=zeros, out_indices=self.out.positions)

        return [run]


def decode_case(requests: int, new: int, length: int, heads: int, k: int, trace: Trace | None = None) -> Case:
    bytes_read = 132 * requests * length
    problem = Problem(requests, new, length, heads, k, rotation(bytes_read))
    if trace:
        problem.follow(trace)
    name, calls = f"decode {requests}x{new}x{length} h={heads} k={k}", each(problem.run, problem.caches)
    return Case(name, calls, problem.check, bytes_read / BYTES, {"deepgemm+sglang": problem.peers_decode})


def prefill_case(cached: int, new: int, heads: int, k: int, trace: Trace | None = None) -> Case:
    problem = Problem(1, new, cached + new, heads, k, range(1))
    if trace:
        problem.follow(trace)
    name, calls = f"prefill {cached}+{new} h={heads} k={k}", each(problem.run, problem.caches)
    floor = 2 * heads * 128 * int(problem.seen.sum()) / FP8_FLOP
    return Case(name, calls, problem.check, floor, {"deepgemm+sglang": problem.peers_prefill})


def cases(trace: Trace | None = None) -> Iterator[Case]:
    yield from (decode_case(*shape, trace) for shape in DECODE)
    yield from (prefill_case(*shape, trace) for shape in PREFILL)


def bf16_case(requests: int, new: int, length: int, heads: int, k: int) -> Case:
    """Keys and queries of 16 bits, beside the same in FP8."""
    decode = new <= 8
    fp8 = Problem(requests, new, length, heads, k, rotation(132 * requests * length) if decode else range(1))
    wide = fp8.in_bf16()
    name = (f"decode {requests}x{new}x{length}" if decode else f"prefill {length - new}+{new}") + f" h={heads} k={k}"
    return Case(
        name, each(wide.run, wide.caches), wide.check, None, {"keysieve_fp8": lambda: each(fp8.run, fp8.caches)}
    )


def bf16_cases() -> Iterator[Case]:
    yield from (bf16_case(*shape) for shape in DECODE)
    yield from (bf16_case(1, new, cached + new, *rest) for cached, new, *rest in PREFILL)


def trace_cases(path: Path | None) -> Iterator[Case]:
    if path is not None:
        yield from cases(load_trace(path, torch.device("cuda")))


def prompt_case(length: int, trace: Trace | None, step: int = 8192, heads: int = 32, k: int = 2048) -> Case:
    """A whole prompt, `step` rows to a call. Each has a table that just holds its keys, and the last is checked."""
    problem = Problem(1, step, length, heads, k, range(1))
    if trace:
        problem.follow(trace)
    table, ends = problem.batch.page_table, range(step, length + 1, step)
    batches = [ks.Batch(table[:, : ceil_div(end, PAGE_SIZE)], table.new_tensor([end])) for end in ends]

    def prefill() -> None:
        for batch in batches:
            ks.select_tokens(problem.q, problem.weights, problem.caches[0], batch, k, out=problem.out)

    def timer(calls: Calls) -> float:
        """One run is long enough, and the first is a warm-up."""
        return round([elapsed(calls[0])[1] for _ in range(2)][1], 1)

    name, floor = f"prompt of {length} h={heads}{', trace' * bool(trace)}", heads * 128 * length**2 / FP8_FLOP
    return Case(name, [prefill], problem.check, floor, timer=timer)


def _inputs(path: Path | None) -> list[Trace | None]:
    """Random ones, and any trace's."""
    return [None] if path is None else [None, load_trace(path, torch.device("cuda"))]


def prompt_cases(path: Path | None) -> Iterator[Case]:
    return (prompt_case(length, trace) for trace in _inputs(path) for length in PROMPTS)


def pruning_case(cached: int, new: int, heads: int, bf16: bool, trace: Trace | None) -> Case:
    """Beside the same call without pruning."""
    problem = Problem(1, new, cached + new, heads, 2048, range(1))
    problem = problem.in_bf16() if bf16 else problem
    if trace:
        problem.follow(trace)
    (select,) = each(problem.run, problem.caches)
    name = f"prefill {cached}+{new} h={heads}" + ", bf16" * bf16 + ", trace" * bool(trace)
    return Case(
        name, [select], problem.check, None, {"keysieve_unpruned": lambda: [under(select, pruning, MIN_ROWS=new + 1)]}
    )


def pruning_cases(path: Path | None) -> Iterator[Case]:
    return (pruning_case(*shape, trace) for trace in _inputs(path) for shape in PRUNING)


def own_heads_cases(path: Path | None) -> Iterator[Case]:
    """On any layer, with as many heads as it has."""
    if path is not None:
        trace = load_trace(path, torch.device("cuda"))
        case = pruning_case(126976, 4096, trace.index_q.shape[1], False, trace)
        yield dataclasses.replace(case, shape=path.stem)


def capacity_case(requests: int, new: int, length: int) -> Case:
    """Short requests under a page table for 1M keys, beside the same under a table that just holds them."""
    decode = new <= 8
    tight = Problem(requests, new, length, 64, 2048, rotation(132 * requests * length) if decode else range(1))
    wide, table = copy.copy(tight), tight.batch.page_table
    wide.batch = ks.Batch(
        torch.nn.functional.pad(table, (0, (1 << 20) // PAGE_SIZE - table.shape[1])), tight.batch.lengths
    )
    name = f"decode {requests}x{new}x{length}" if decode else f"prefill {length - new}+{new}"
    return Case(
        name, each(wide.run, wide.caches), wide.check, None, {"keysieve_tight": lambda: each(tight.run, tight.caches)}
    )


def capacity_cases() -> Iterator[Case]:
    yield from (capacity_case(*shape) for shape in CAPACITY)


def gating_case(cached: int, new: int, trace: Trace | None = None) -> Case:
    problem = Problem(1, new, cached + new, 64, 2048, range(1))
    if trace:
        problem.follow(trace)

    always = {"MIN_KEYS": 0, "MIN_PASSES": 0, "MAX_BUFFER": 0}
    select, check = (
        under(call, pruning, MIN_ROWS=new + 1) for call in (*each(problem.run, problem.caches), problem.check)
    )
    others = {
        "keysieve_ungated": lambda: [under(select, fused, MIN_KEYS=1 << 30)],
        "keysieve_redone": lambda: [under(select, fused, **always, threshold_rank=lambda *_: 1)],
    }
    name = f"prefill {cached}+{new}" + (", trace" if trace else "")
    return Case(name, [under(select, fused, **always)], under(check, fused, **always), None, others)


def gating_cases(path: Path | None) -> Iterator[Case]:
    yield from (gating_case(*shape) for shape in GATING)
    if path is not None:
        trace = load_trace(path, torch.device("cuda"))
        yield from (gating_case(*shape, trace) for shape in GATING[:-1])
