"""Attention over keys and values."""

import math
from collections.abc import Iterator

import torch

import keysieve as ks
from benchmarks import attention
from benchmarks.blocks import DIM, K, sglang_prefill, sglang_requests
from benchmarks.timing import (
    BF16_FLOP,
    BYTES,
    Calls,
    Case,
    each,
    full_batch,
    require_alike,
    require_within_limits,
    rotation,
)
from keysieve.testing.outcome import BLOCK_SIZE, Outcome, check_paged_attention

BLOCK_DECODE = [(1, 8192), (32, 8192), (128, 8192)]  # requests, length
BLOCK_PREFILL = [
    (61440, 4096),
    (61440, 16384),
    (61440, 4096, 8),
    (4096, 4096, 8),
    (900000, 1000, 8),
]  # cached tokens, new tokens, heads
DENSE_DECODE = [(1, 8192), (1, 131072), (32, 8192)]  # requests, length
TOKEN_ROWS, TOKEN_LENGTH, TOKEN_K, NEIGHBOURS = 4096, 32768, 2048, 16
TOKEN_SHAPE = (32, 8, 128)  # Qwen3-8B's
BLOCK_SHAPE, DENSE_SHAPE = (16, 1, DIM), (64, 8, 64)  # heads, KV heads, dim


class Problem:
    """With `among`, each row attends to K of that many leading blocks; otherwise to every key."""

    def __init__(self, batch: ks.Batch, rows: int, shape: tuple[int, ...], copies: range, among: int = 0) -> None:
        heads, kv_heads, dim = shape
        pool = (2, batch.page_table.numel(), BLOCK_SIZE, kv_heads, dim)
        self.caches = [ks.KVCache(*torch.randn(pool, dtype=torch.bfloat16)) for _ in copies]
        self.batch, self.q, self.scale = batch, torch.randn(rows, heads, dim, dtype=torch.bfloat16), dim**-0.5
        self.blocks = torch.rand(rows, 1, among).argsort()[..., :K].sort().values.int() if among else None

    def run(self, cache: ks.KVCache) -> ks.AttentionState:
        if self.blocks is None:
            return ks.paged_attention(self.q, cache, self.batch, scale=self.scale)
        return ks.block_attention(self.q, cache, self.batch, self.blocks, scale=self.scale)

    def check(self) -> None:
        found, cache = Outcome(""), self.caches[0]
        check_paged_attention(found, self.q, cache, self.batch, self.blocks, self.scale, self.run(cache).out)
        require_within_limits(found)

    def sglang(self, function, arguments: dict) -> Calls:
        arguments |= {"q": self.q, "sink": None, "topk_idx": self.blocks.view(1, -1, K)}
        return each(
            lambda kv: function(k_cache=kv.k.flatten(0, 1), v_cache=kv.v.flatten(0, 1), **arguments), self.caches
        )

    def sglang_decode(self) -> Calls:
        from sglang.kernels.ops.attention.minimax_sparse.decode import topk_sparse as peer

        sizes = {"block_size": BLOCK_SIZE, "page_size": BLOCK_SIZE}
        return self.sglang(peer.flash_decode_with_gqa_share_sparse, sglang_requests(self.batch) | sizes)

    def sglang_prefill(self) -> Calls:
        from sglang.kernels.ops.attention.minimax_sparse.prefill import topk_sparse as peer

        return self.sglang(peer.flash_prefill_with_gqa_share_sparse, sglang_prefill(self.batch, len(self.q)))

    def in_fp8(self) -> None:
        """As vLLM lays out one KV head, which FlashInfer asks for."""
        pools = [
            torch.cat([kv.k, kv.v], -1).to(torch.float8_e4m3fn).flatten().view(-1, 1, BLOCK_SIZE, 2 * DIM)
            for kv in self.caches
        ]
        self.caches = [ks.KVCache(*pool.transpose(1, 2).chunk(2, -1)) for pool in pools]

    def flashinfer(self) -> Calls:
        """It picks its CUDA kernels, or from 8,192 rows its CuTe DSL one."""
        from flashinfer import msa_ops as peer

        rows, blocks, out = len(self.q), self.blocks.view(1, -1, K), torch.empty_like(self.q)
        options = {"page_table": self.batch.page_table, "seqused_k": self.batch.lengths, "causal": True, "out": out}
        attend = peer.msa_sparse_decode_attention
        if rows > self.batch.requests:
            attend, options["cu_seqlens_q"] = peer.msa_sparse_attention, torch.tensor([0, rows], dtype=torch.int32)
        calls = each(
            lambda kv: attend(self.q, kv.k.transpose(1, 2), kv.v.transpose(1, 2), blocks, **options), self.caches
        )
        require_alike(calls[0](), self.run(self.caches[0]).out)
        return calls

    def torch_sdpa(self) -> Calls:
        """It takes contiguous keys, [requests, KV heads, length, dim]. Gathering them is not timed."""
        table, attend = self.batch.page_table, torch.nn.functional.scaled_dot_product_attention
        pairs = [
            [part[table].flatten(1, 2).transpose(1, 2).contiguous() for part in (kv.k, kv.v)] for kv in self.caches
        ]
        return each(lambda pair: attend(self.q[:, :, None], *pair, enable_gqa=True), pairs)

    def case(self, name: str, floor: float | None, **peers) -> Case:
        return Case(name, each(self.run, self.caches), self.check, floor, peers)


def block_decode_case(requests: int, length: int) -> Case:
    bytes_read = requests * K * BLOCK_SIZE * 4 * DIM
    batch = full_batch(requests, length, BLOCK_SIZE)
    problem = Problem(batch, requests, BLOCK_SHAPE, rotation(bytes_read), length // BLOCK_SIZE)
    return problem.case(f"block decode {requests} h=16", bytes_read / BYTES, sglang=problem.sglang_decode)


def block_prefill_case(cached: int, new: int, heads: int = 16) -> Case:
    batch, shape = full_batch(1, cached + new, BLOCK_SIZE), (heads, *BLOCK_SHAPE[1:])
    problem = Problem(batch, new, shape, range(1), cached // BLOCK_SIZE)
    floor = 4 * problem.q.numel() * K * BLOCK_SIZE / BF16_FLOP
    return problem.case(f"block prefill {cached}+{new} h={heads}", floor, sglang=problem.sglang_prefill)


def fp8_case(requests: int, new: int, length: int, drifting: bool = False) -> Case:
    """With `drifting`, a row has all but one of the last row's blocks."""
    among, copies = (
        (length - new) // BLOCK_SIZE,
        rotation(requests * K * BLOCK_SIZE * 2 * DIM) if new == 1 else range(1),
    )
    problem = Problem(full_batch(requests, length, BLOCK_SIZE), requests * new, BLOCK_SHAPE, copies, among)
    problem.in_fp8()
    if drifting:
        problem.blocks = attention.drifting_picks(new, among, K, 1)[:, None]
    name = f"decode {requests}" if new == 1 else f"prefill {length - new}+{new}"
    return problem.case(f"block {name} h=16{', drifting' * drifting}", None, flashinfer=problem.flashinfer)


def fp8_cases() -> Iterator[Case]:
    yield from (fp8_case(requests, 1, length) for requests, length in BLOCK_DECODE)
    yield from (fp8_case(1, new, 61440 + new, drifting) for new in (4096, 8192) for drifting in (False, True))


def dense_case(requests: int, length: int) -> Case:
    bytes_read = requests * length * 4 * DENSE_SHAPE[1] * DENSE_SHAPE[2]
    problem = Problem(full_batch(requests, length, BLOCK_SIZE), requests, DENSE_SHAPE, rotation(bytes_read))
    return problem.case(f"dense decode {requests}x{length}", bytes_read / BYTES, torch_sdpa=problem.torch_sdpa)


def token_picks(union: float | None) -> torch.Tensor:
    """Neighbouring rows choose `union` × k distinct keys on average, or choose independently."""
    if union is None:
        return attention.picks(TOKEN_ROWS, TOKEN_LENGTH, TOKEN_K, shared=True).sort().values
    others = TOKEN_LENGTH - TOKEN_K
    never_chosen = 1 - (union - 1) * TOKEN_K / others
    changed = math.ceil(others * (1 - never_chosen ** (1 / (NEIGHBOURS - 1))))
    return attention.drifting_picks(TOKEN_ROWS, TOKEN_LENGTH, TOKEN_K, changed)


def token_prefill_case(union: float | None) -> Case:
    """SDPA attends to every key."""
    (heads, kv_heads, dim), slots = TOKEN_SHAPE, token_picks(union)
    pages = torch.randn(2, TOKEN_LENGTH // 64, 64, kv_heads, dim).bfloat16()
    problem = attention.Problem(TOKEN_ROWS, heads, [[(ks.KVCache(*pages), slots)]], False)

    def torch_sdpa() -> Calls:
        theirs = [one.transpose(0, 1)[None] for one in (problem.q, *pages.flatten(1, 2))]
        return [lambda: torch.nn.functional.scaled_dot_product_attention(*theirs, enable_gqa=True)]

    name = f"token prefill {TOKEN_ROWS} h={heads}/{kv_heads} " + (f"union={union}k" if union else "independent")
    floor = 4 * problem.q.numel() * TOKEN_K / BF16_FLOP
    return Case(name, each(problem.run, problem.copies), problem.check, floor, {"torch_sdpa": torch_sdpa})


def token_cases() -> Iterator[Case]:
    return map(token_prefill_case, (2, 4, 5.5, 8, None))


def cases() -> Iterator[Case]:
    yield from (block_decode_case(*shape) for shape in BLOCK_DECODE)
    yield from (block_prefill_case(*shape) for shape in BLOCK_PREFILL)
    yield from (dense_case(*shape) for shape in DENSE_DECODE)
