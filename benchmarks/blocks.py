"""`select_blocks` over bf16 keys, with one index head, as a rank of MiniMax-M3 has."""

from collections.abc import Iterator

import torch

import keysieve as ks
from benchmarks.timing import BF16_FLOP, BYTES, Calls, Case, each, filled, full_batch, require_within_limits, rotation
from keysieve.testing.outcome import BLOCK_SIZE, Outcome, check_block_selection

PREFILL = [(80512, 305), (900000, 1000), (200000, 16384)]  # cached tokens, new tokens
DECODE = [(1, 131072), (1, 1048576), (32, 131072)]  # requests, length
DIM, K = 128, 16
PEER_OPTIONS = {"topk": K, "init_blocks": 0, "local_blocks": 1, "disable_index_value": True, "page_size": BLOCK_SIZE}


def sglang_requests(batch: ks.Batch) -> dict[str, torch.Tensor]:
    """SGLang's table has a slot for every token."""
    slots = (batch.page_table * BLOCK_SIZE).repeat_interleave(BLOCK_SIZE, 1)
    slots += torch.arange(slots.shape[1], dtype=torch.int32) % BLOCK_SIZE
    return {"req_to_token": slots, "seq_lens": batch.lengths, "slot_ids": torch.arange(batch.requests).int()}


def sglang_prefill(batch: ks.Batch, rows: int) -> dict:
    """What both of SGLang's prefill kernels take, for one request."""
    starts = torch.tensor([0, rows], dtype=torch.int32)
    sizes = {"max_seqlen_q": rows, "max_seqblock_q": rows, "block_size_q": 1, "block_size_k": BLOCK_SIZE}
    return (
        sglang_requests(batch)
        | sizes
        | {"cu_seqlens": starts, "cu_seqblocks_q": starts, "prefix_lens": batch.lengths - rows}
    )


class Problem:
    def __init__(self, requests: int, new: int, length: int, dtype: torch.dtype = torch.bfloat16) -> None:
        self.batch, self.length = full_batch(requests, length, BLOCK_SIZE), length
        pages, copies = self.batch.page_table.numel(), rotation(requests * length * dtype.itemsize * DIM)
        self.caches = [filled(ks.IndexCache.empty(pages, BLOCK_SIZE, DIM, dtype=dtype)) for _ in copies]
        self.q = torch.randn(requests * new, 1, DIM).to(dtype)

    def calls(self, num_splits: int | None = None) -> Calls:
        return each(lambda cache: ks.select_blocks(self.q, cache, self.batch, K, num_splits=num_splits), self.caches)

    def check(self) -> None:
        found = Outcome("")
        for num_splits in (None, 1):
            check_block_selection(found, self.q, self.caches[0], self.batch, self.calls(num_splits)[0]())
        require_within_limits(found)

    def peer(self, function, arguments: dict) -> Calls:
        arguments |= {"q": self.q, "v_cache": None, "sink": None, **PEER_OPTIONS}
        return each(lambda cache: function(k_cache=cache.buffer.view(-1, 1, DIM), **arguments), self.caches)

    def peer_prefill(self) -> Calls:
        from sglang.kernels.ops.attention.minimax_sparse.prefill import flash_with_topk_idx as peer

        sizes = {"max_seqlen_k": self.length, "all_seqblock_q": len(self.q)}
        return self.peer(peer.flash_prefill_with_topk_index, sglang_prefill(self.batch, len(self.q)) | sizes)

    def peer_decode(self) -> Calls:
        from sglang.kernels.ops.attention.minimax_sparse.decode import flash_with_topk_idx as peer

        sizes = {"max_seqlen": self.length, "block_size": BLOCK_SIZE}
        return self.peer(peer.flash_decode_with_topk_idx, sglang_requests(self.batch) | sizes)

    def flashinfer(self, selecting: bool = True) -> Calls:
        """As vLLM calls it. FP8 decode's scores, and some shapes' top-k, are its CuTe DSL kernels."""
        from flashinfer import msa_ops as peer

        requests, new = self.batch.requests, len(self.q) // self.batch.requests
        paging = {"page_table": self.batch.page_table, "seqused_k": self.batch.lengths, "max_seqlen_q": new}
        blocks, starts = self.batch.page_table.shape[1], torch.arange(requests + 1).int() * new
        seen = (torch.arange(self.length - new, self.length).repeat(requests) // BLOCK_SIZE + 1).int()
        scores = torch.empty(1, blocks, len(self.q))

        def run(cache: ks.IndexCache) -> None:
            keys = cache.buffer.view(-1, 1, BLOCK_SIZE, DIM)
            peer.msa_proxy_score(self.q, keys, starts, max_k_tiles=blocks, output=scores, **paging)
            if selecting:
                peer.msa_topk_select(scores, K, seen, force_end_blocks=1)

        return each(run, self.caches)


def prefill_case(cached: int, new: int) -> Case:
    problem = Problem(1, new, cached + new)
    floor = 2 * DIM * max(new * (cached + new / 2) / BF16_FLOP, (cached + new) / BYTES)
    others = {"keysieve_one_split": lambda: problem.calls(1), "sglang_one_split": problem.peer_prefill}
    return Case(f"prefill {cached}+{new}", problem.calls(), problem.check, floor, others)


def decode_case(requests: int, length: int) -> Case:
    problem, floor = Problem(requests, 1, length), requests * length * 2 * DIM / BYTES
    peers = {"sglang": problem.peer_decode, "flashinfer": problem.flashinfer}
    return Case(f"decode {requests}x{length}", problem.calls(), problem.check, floor, peers)


def cases() -> Iterator[Case]:
    yield from (prefill_case(*shape) for shape in PREFILL)
    yield from (decode_case(*shape) for shape in DECODE)


def fp8_case(requests: int, new: int, length: int) -> Case:
    """e4m3 keys and queries, which take the FP8 tensor cores, beside bf16 ones."""
    problem = Problem(requests, new, length, torch.float8_e4m3fn)
    name = f"decode {requests}x{length}" if new == 1 else f"prefill {length - new}+{new}"
    others = {"keysieve_bf16": lambda: Problem(requests, new, length).calls(), "flashinfer": problem.flashinfer}
    others["flashinfer_scores"] = lambda: problem.flashinfer(selecting=False)
    return Case(name, problem.calls(), problem.check, None, others)


def fp8_cases() -> Iterator[Case]:
    yield from (fp8_case(1, new, cached + new) for cached, new in PREFILL)
    yield from (fp8_case(requests, 1, length) for requests, length in DECODE)
