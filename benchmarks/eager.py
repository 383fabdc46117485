"""The host's time for one call outside a CUDA graph, on a decode step of DeepSeek-V3.2 or MiniMax-M3."""

import functools
from collections.abc import Callable, Iterator

import torch

import keysieve as ks
from benchmarks import attention, indexer, topk
from benchmarks.timing import (
    PAGE_SIZE,
    Calls,
    Case,
    filled,
    full_batch,
    host_microseconds,
    require,
    require_within_limits,
)
from keysieve import formats
from keysieve.runtime.operation import OPERATIONS
from keysieve.testing.outcome import BLOCK_SIZE, Outcome, check_block_selection, check_paged_attention

ROWS, MOST_ROWS, LENGTH, K = 8, 64, 8192, 2048
call = functools.partial


def case(name: str, operation: str, make: Callable[[int], functools.partial], check: Callable, **peers) -> Case:
    """`make(rows)` gives a call, with `out=` if the operation has one."""
    fixed, changing = make(ROWS), [make(rows) for rows in range(1, MOST_ROWS + 1)]
    forget_plans = OPERATIONS[operation].plans.clear
    others = {
        "keysieve_changing": lambda: changing,
        "keysieve_unseen": lambda: [lambda one=one: (forget_plans(), one()) for one in changing],
    }
    if "out" in fixed.keywords:
        others["keysieve_allocating"] = lambda: [call(fixed, out=None)]
    return Case(name, [fixed], check, None, others | peers, host_microseconds)


def topk_case() -> Case:
    def make(rows: int) -> functools.partial:
        one = topk.Problem(torch.randn(rows, LENGTH), K)
        return call(ks.topk, one.scores, K, lengths=one.lengths, page_table=one.table, page_size=PAGE_SIZE, out=one.out)

    problem = topk.Problem(torch.randn(ROWS, LENGTH), K)
    return case("topk", "topk", make, problem.check, sglang=problem.sglang)


def select_tokens_case(dtype: torch.dtype) -> Case:
    problem = indexer.Problem(ROWS, 1, LENGTH, 64, K, range(1))

    def make(rows: int) -> functools.partial:
        one = indexer.Problem(rows, 1, LENGTH, 64, K, range(1))
        return call(ks.select_tokens, one.q.to(dtype), one.weights, one.caches[0], one.batch, K, out=one.out)

    if dtype == torch.bfloat16:
        problem.q = problem.q.to(dtype)
        return case("select_tokens, bf16 queries", "select_tokens", make, problem.check)
    return case("select_tokens", "select_tokens", make, problem.check, **{"deepgemm+sglang": problem.peers_decode})


def state(rows: int, heads: int, dim: int) -> ks.AttentionState:
    return ks.AttentionState(torch.empty(rows, heads, dim, dtype=torch.bfloat16), torch.empty(rows, heads))


def sparse_attention_case() -> Case:
    cache, heads = attention.cache_of(LENGTH, 656), 16

    def problem_of(rows: int) -> attention.Problem:
        return attention.Problem(rows, heads, [[(cache, attention.picks(rows, LENGTH, K, shared=True))]], False)

    def make(rows: int) -> functools.partial:
        one = problem_of(rows)
        return call(ks.sparse_attention, one.q, *one.copies[0][0], scale=one.scale, out=state(rows, heads, 512))

    problem = problem_of(ROWS)
    return case("sparse_attention", "sparse_attention_latent", make, problem.check, flashmla=problem.flashmla_decode)


def write_case(cache: ks.IndexCache | ks.LatentCache, operation: str, **peers) -> Case:
    def make(rows: int) -> functools.partial:
        return call(cache.write, torch.randperm(LENGTH)[:rows], torch.randn(rows, cache.dim, dtype=torch.bfloat16))

    def check() -> None:
        write, wanted = make(ROWS), cache.buffer.clone()
        formats.named(cache.format).write(wanted, *write.args, cache.scale, False)
        write()
        require(torch.equal(cache.buffer, wanted), f"the bytes of {cache.format}")

    peers = {name: call(peer, cache, *make(ROWS).args) for name, peer in peers.items()}
    return case(f"{type(cache).__name__}.write", operation, make, check, **peers)


def sglang_index_write(cache: ks.IndexCache, slots: torch.Tensor, keys: torch.Tensor) -> Calls:
    from sglang.kernels.ops.kvcache.dsa_fused_store_index_cache import fused_store_index_k_cache

    return [call(fused_store_index_k_cache, keys, cache.buffer.flatten(1), slots, PAGE_SIZE)]


def block_cases() -> Iterator[Case]:
    pages, heads, dim, k = MOST_ROWS * LENGTH // BLOCK_SIZE, 8, 128, 16
    index = filled(ks.IndexCache.empty(pages, BLOCK_SIZE, dim, dtype=torch.bfloat16))
    kv = ks.KVCache(*torch.randn(2, pages, BLOCK_SIZE, 1, dim, dtype=torch.bfloat16))

    def select(rows: int) -> functools.partial:
        q, out = torch.randn(rows, 1, dim, dtype=torch.bfloat16), torch.empty(rows, 1, k, dtype=torch.int32)
        return call(ks.select_blocks, q, index, full_batch(rows, LENGTH, BLOCK_SIZE), k, out=out)

    def attend(rows: int) -> functools.partial:
        q, selection = torch.randn(rows, heads, dim, dtype=torch.bfloat16), select(rows)
        batch, out = selection.args[2], state(rows, heads, dim)
        return call(ks.block_attention, q, kv, batch, selection(), scale=dim**-0.5, out=out)

    def write(rows: int) -> functools.partial:
        return call(kv.write, torch.randperm(LENGTH)[:rows], *torch.randn(2, rows, 1, dim, dtype=torch.bfloat16))

    def check_selection() -> None:
        one, found = select(ROWS), Outcome("")
        check_block_selection(found, *one.args[:3], one())
        require_within_limits(found)

    def check_attention() -> None:
        one, found = attend(ROWS), Outcome("")
        check_paged_attention(found, *one.args, dim**-0.5, one().out)
        require_within_limits(found)

    def check_write() -> None:
        one = write(ROWS)
        one()
        require(
            all(map(torch.equal, kv.read(one.args[0]), (part.float() for part in one.args[1:]))), "the keys written"
        )

    yield case("KVCache.write", "write_kv", write, check_write)
    yield case("select_blocks", "select_blocks", select, check_selection)
    yield case("block_attention", "paged_attention", attend, check_attention)


def cases() -> Iterator[Case]:
    yield topk_case()
    yield select_tokens_case(torch.float8_e4m3fn)
    yield select_tokens_case(torch.bfloat16)
    yield sparse_attention_case()
    yield write_case(ks.IndexCache.empty(LENGTH // PAGE_SIZE), "write_index", sglang=sglang_index_write)
    yield write_case(ks.LatentCache.empty(LENGTH // PAGE_SIZE), "write_latent")
    yield from block_cases()
