"""The drop-ins beside the functions that they stand in for, each given the very same call."""

import dataclasses
import importlib
import itertools
from collections.abc import Callable, Iterator
from types import ModuleType

import torch

import keysieve as ks
from benchmarks import attention
from benchmarks.timing import (
    Calls,
    Case,
    each,
    filled,
    full_batch,
    host_microseconds,
    require,
    require_within_limits,
    rotation,
)
from keysieve import reference
from keysieve.compat import deep_gemm, flash_mla, sglang
from keysieve.testing.outcome import Outcome, check_attention, relative_error

INDEX_HEADS, K = 64, 2048
PEERS = {
    deep_gemm: "vllm.third_party.deep_gemm",
    flash_mla: "vllm.third_party.flashmla.flash_mla_interface",
    sglang: "sglang.kernels.ops.attention.dsv4.topk",
}


def case(shape: str, ours: ModuleType, bind: Callable, check: Callable) -> Case:
    """`bind(library)` does the library's planning, which is not timed, and returns the calls."""
    calls = bind(ours)

    def check_twice() -> None:  # a repeated call takes a shortcut
        for _ in range(2):
            check(calls[0]())

    return Case(shape, calls, check_twice, None, {"peer": lambda: bind(importlib.import_module(PEERS[ours]))})


def index_queries(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    return ks.quantize_index_queries(torch.randn(rows, INDEX_HEADS, 128).bfloat16(), torch.randn(rows, INDEX_HEADS))


def require_scores(got: torch.Tensor, q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> None:
    wanted = weights.double() @ (q.double() @ keys.double().T).relu()
    require(relative_error(got[: len(keys)], wanted) < 2**-11, "the last row's scores")


def paged_logits(requests: int, length: int, rotating: bool = False) -> Case:
    batch, (q, weights) = full_batch(requests, length), index_queries(requests)
    cache, lengths = filled(ks.IndexCache.empty(batch.page_table.numel())), batch.lengths[:, None]
    last_slots = reference.slots_of(batch.page_table[-1], cache.page_size, torch.arange(length))
    buffers = [cache.buffer.clone() for _ in (rotation(cache.buffer.nbytes) if rotating else range(1))]

    def bind(library: ModuleType) -> Calls:
        plan = library.get_paged_mqa_logits_metadata(lengths, cache.page_size, library.get_num_sms())
        queries, rest = (q[:, None], None), (weights, lengths, batch.page_table, plan, length)
        return each(lambda buffer: library.fp8_fp4_paged_mqa_logits(queries, buffer, *rest), buffers)

    def check(logits: torch.Tensor) -> None:
        require_scores(logits[-1], q[-1], weights[-1], cache.read(last_slots))

    return case(f"fp8_fp4_paged_mqa_logits {requests}x{length}" + ", rotating" * rotating, deep_gemm, bind, check)


def contiguous_logits(requests: int, cached: int, new: int) -> Case:
    length, (q, weights) = cached + new, index_queries(requests * new)
    keys, scales = torch.randn(requests * length, 128).to(torch.float8_e4m3fn), torch.rand(requests * length)
    rows = torch.arange(requests * new, dtype=torch.int32)
    starts = rows // new * length
    arguments = (q, None), (keys, scales), weights, starts, starts + cached + rows % new + 1, length

    def check(logits: torch.Tensor) -> None:
        require_scores(logits[-1], q[-1], weights[-1], keys[-length:].float() * scales[-length:, None])

    shape = f"fp8_fp4_mqa_logits {requests}x({cached}+{new})"
    return case(shape, deep_gemm, lambda library: [lambda: library.fp8_fp4_mqa_logits(*arguments)], check)


def attention_check(q: torch.Tensor, sources: list, sinks: torch.Tensor | None) -> Callable:
    def check(results: tuple) -> None:
        found = Outcome("")
        check_attention(found, q, sources, q.shape[2] ** -0.5, sinks, results[0].view(*q.shape[:2], -1))
        require_within_limits(found)

    return check


def decode(rows: int, width: int, heads: int = 64) -> Case:
    """With 584 bytes it is DeepSeek-V4's call: a window, a second cache, sinks and the lists' lengths."""
    counts, sinks = ((K,), None) if width == 656 else ((128, 512), torch.randn(heads))
    sources = [(attention.cache_of(rows * 4096, width), attention.picks(rows, 4096, k)) for k in counts]
    (cache, slots), *extra = sources
    q = torch.randn(rows, heads, cache.dim, dtype=torch.bfloat16)
    options = {"is_fp8_kvcache": True, "indices": slots[:, None], "attn_sink": sinks}
    for other, other_slots in extra:
        options |= {"extra_k_cache": other.buffer, "extra_indices_in_kvcache": other_slots[:, None]}
        lengths = (torch.full((rows,), k, dtype=torch.int32) for k in counts)
        options |= zip(("topk_length", "extra_topk_length"), lengths, strict=True)

    def bind(library: ModuleType) -> Calls:
        plan = library.get_mla_metadata()[0]
        return [lambda: library.flash_mla_with_kvcache(q[:, None], cache.buffer, None, None, 512, plan, **options)]

    return case(f"flash_mla_with_kvcache {rows} h={heads} {width}", flash_mla, bind, attention_check(q, sources, sinks))


def prefill(rows: int, with_sinks: bool, heads: int = 64) -> Case:
    cache, slots = attention.cache_of(32768, 576), attention.picks(rows, 32768, K, shared=True)
    q, sinks = torch.randn(rows, heads, 576, dtype=torch.bfloat16), torch.randn(heads) if with_sinks else None
    arguments = q, cache.buffer.view(-1, 1, 576), slots[:, None], 576**-0.5, 512, sinks
    shape = f"flash_mla_sparse_fwd {rows} h={heads}" + ", sinks" * with_sinks
    check = attention_check(q, [(cache, slots)], sinks)
    return case(shape, flash_mla, lambda library: [lambda: library.flash_mla_sparse_fwd(*arguments)], check)


def ragged_topk(rows: int, length: int) -> Case:
    scores, out = torch.randn(rows, length), torch.empty(rows, K, dtype=torch.int32)
    lengths, offsets = torch.full((rows,), length, dtype=torch.int32), torch.arange(rows, dtype=torch.int32) * length

    def bind(library: ModuleType) -> Calls:
        return [lambda: library.topk_transform_ragged_v2(scores, lengths, out_offsets=offsets, out_indices=out)]

    def check(_: None) -> None:
        wanted = scores[-1].argsort(descending=True, stable=True)[:K].sort().values + offsets[-1]
        require(torch.equal(out[-1].long(), wanted), "the last row's selection")

    return case(f"topk_transform_ragged_v2 {rows}x{length}", sglang, bind, check)


def cases() -> Iterator[Case]:
    yield from itertools.starmap(ragged_topk, [(32, 32768), (4096, 32768)])
    yield from itertools.starmap(paged_logits, [(1, 131072), (8, 32768), (32, 131072)])
    yield from itertools.starmap(paged_logits, [(1, 131072, True), (8, 32768, True)])
    yield from itertools.starmap(decode, itertools.product((1, 32, 128), (656, 584)))
    yield from itertools.starmap(contiguous_logits, [(1, 28672, 4096), (8, 7680, 512)])
    yield from itertools.starmap(prefill, itertools.product((512, 8192), (False, True)))


def eager_cases() -> Iterator[Case]:
    """Each is so small that the host sets the pace."""
    small = ragged_topk(8, 8192), paged_logits(8, 8192), decode(8, 656), decode(8, 584), contiguous_logits(1, 8064, 128)
    return (dataclasses.replace(one, timer=host_microseconds) for one in (*small, prefill(8, True)))


def scratch_mib(calls: Calls) -> float:
    """The most memory that a call holds beyond its results."""
    calls[0]()
    torch.cuda.reset_peak_memory_stats()
    results = calls[0]()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return round(scratch / 2**20, 1)


def memory_cases() -> Iterator[Case]:
    return (dataclasses.replace(one, timer=scratch_mib) for one in cases())
