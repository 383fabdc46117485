"""`sparse_attention` over the latent caches."""

import itertools
from collections.abc import Iterator

import torch

import keysieve as ks
from benchmarks.timing import (
    BF16_FLOP,
    BYTES,
    PAGE_SIZE,
    Calls,
    Case,
    each,
    filled,
    in_turn,
    require_alike,
    require_within_limits,
    rotation,
    shuffled_table,
    under,
)
from keysieve.kernels.sm90.attention_fwd.query_groups import plan as groups
from keysieve.testing.outcome import Outcome, check_attention

# rows, heads, k
DECODE = [
    (1, 16, 2048),
    (1, 128, 2048),
    (8, 128, 2048),
    (32, 128, 2048),
    (8, 16, 2048),
    (32, 16, 2048),
    (32, 64, 2048),
    (128, 16, 2048),
    (128, 128, 2048),
    *((rows, 8, 2048) for rows in (1, 8, 32, 64)),
]
DECODE_V4 = [(1, 8, 512), (32, 8, 512), (128, 16, 1024), (128, 64, 512)]
DECODE_BF16 = [(1, 16), (8, 16), (32, 16), (128, 16), (32, 64), (8, 128), (32, 128), (128, 128)]
PREFILL = [(4096, 16, 2048), (4096, 64, 2048), (4096, 128, 2048)]
# rows, heads, and the keys that they choose among
WIDE_FP8 = list(itertools.product((512, 2048, 8192), (32, 64, 128), (8192, 32768, 65536, 131072)))
PADDING = [(1, 256), (32, 256), (128, 256)]  # rows, live slots
# rows, heads, k, and the distinct keys of four neighbouring rows as a multiple of k
OVERLAPPING = [
    *((4096, 16, 2048, union) for union in (1.6, 2, 2.4, None)),
    *((4096, 8, 2048, union) for union in (2, None)),
    (1024, 16, 2048, 2),
    *((4096, 16, 512, union) for union in (2, None)),
    *((4096, heads, 2048, 2, 656) for heads in (16, 8)),
]
WINDOW = 128


def cache_of(tokens: int, width: int) -> ks.LatentCache:
    return filled(ks.LatentCache.empty(tokens // PAGE_SIZE, PAGE_SIZE, width))


def copy_of(cache: ks.LatentCache) -> ks.LatentCache:
    """With the same page stride, which FlashMLA wants padded."""
    buffer = cache.buffer
    return ks.LatentCache(torch.empty_strided(buffer.shape, buffer.stride(), dtype=buffer.dtype).copy_(buffer))


def repaged(cache: ks.LatentCache) -> ks.LatentCache:
    """Other keys in as many slots, and in pages that FlashMLA takes."""
    return cache_of(len(cache.buffer) * cache.page_size, cache.buffer.shape[-1])


def picks(rows: int, length: int, k: int, shared: bool = False) -> torch.Tensor:
    """k distinct slots for each row, in random order, from its own run of `length` or from a shared one."""
    chosen = torch.topk(torch.rand(rows, length), k).indices
    return (chosen if shared else chosen + length * torch.arange(rows)[:, None]).int()


def drifting_picks(rows: int, length: int, k: int, changed: int) -> torch.Tensor:
    """Each row replaces so many of the last one's keys, at random."""
    dropped = torch.rand(rows, k).topk(changed).indices
    added = k + torch.rand(rows, length - k).topk(changed).indices
    order, chosen = torch.randperm(length, dtype=torch.int32), torch.empty(rows, k, dtype=torch.int32)
    for line, out, into in zip(chosen, dropped, added, strict=True):
        order[out], order[into] = order[into], order[out]
        line.copy_(order[:k])
    return chosen.sort().values


class Problem:
    """`copies` holds lists of one or two (cache, slots) pairs."""

    def __init__(self, rows: int, heads: int, copies: list, with_sinks: bool) -> None:
        self.copies, dim = copies, copies[0][0][0].dim
        self.q, self.scale = torch.randn(rows, heads, dim, dtype=torch.bfloat16), dim**-0.5
        self.sinks = torch.randn(heads) if with_sinks else None

    def run(self, sources: list) -> ks.AttentionState:
        extra = sources[1] if len(sources) > 1 else None
        return ks.sparse_attention(self.q, *sources[0], scale=self.scale, sinks=self.sinks, extra=extra)

    def check(self) -> None:
        found = Outcome("")
        check_attention(found, self.q, self.copies[0], self.scale, self.sinks, self.run(self.copies[0]).out)
        require_within_limits(found)

    def flashmla(self, rows_per_request: int) -> Calls:
        return self.flashmla_decode() if rows_per_request == 1 else self.flashmla_prefill()

    def flashmla_decode(self) -> Calls:
        """Its decode takes 64 or 128 heads, so fewer are padded, as the engines pad them."""
        from vllm.third_party.flashmla import flash_mla_interface as peer

        rows, heads, dim = self.q.shape
        q, sinks = torch.randn(rows, 1, max(heads, 64), dim, dtype=torch.bfloat16), torch.randn(max(heads, 64))
        work, _ = peer.get_mla_metadata()

        def run(sources: list) -> None:
            (cache, slots), *rest = sources
            options = {"is_fp8_kvcache": True, "indices": slots[:, None], "attn_sink": sinks}
            for other, other_slots in rest:
                options |= {"extra_k_cache": other.buffer, "extra_indices_in_kvcache": other_slots[:, None]}
            peer.flash_mla_with_kvcache(q, cache.buffer, None, None, 512, work, **options)

        return each(run, self.copies)

    def flashmla_prefill(self) -> Calls:
        """It takes one bf16 cache and one list. Dequantising and joining those is not timed."""
        from vllm.third_party.flashmla import flash_mla_interface as peer

        keys, lists = [], []
        for cache, slots in self.copies[0]:
            lists.append(torch.where(slots < 0, -1, slots + sum(map(len, keys))))
            keys.append(cache.read(torch.arange(len(cache.buffer) * cache.page_size)).bfloat16())
        joined = (torch.cat(keys)[:, None], torch.cat(lists, 1)[:, None])
        return [lambda: peer.flash_mla_sparse_fwd(self.q, *joined, self.scale, attn_sink=self.sinks)]

    def flashinfer(self) -> Calls:
        """It takes 8 heads, up to 64 rows and no sinks."""
        from flashinfer import mla as peer

        rows = len(self.q)
        workspace = torch.empty(peer.get_sparse_mla_sm90_workspace_size_bytes(rows, 1), dtype=torch.uint8)
        lengths, options = torch.full((rows,), 2048).int(), {"sm_scale": self.scale, "backend": "specialized"}

        def run(sources: list) -> None:
            ((cache, slots),) = sources
            pages = cache.buffer.view(-1, PAGE_SIZE, 656)
            peer.sparse_mla_decode_sm90(self.q[:, None], pages, slots[:, None], lengths, workspace, **options)

        return each(run, self.copies)

    def sglang(self) -> Calls:
        """Its CuTe DSL kernel, for 16 heads of DeepSeek-V4 on dequantised keys."""
        from sglang.kernels.ops.attention.dsv4.cute_sparse_mla_h16 import cute_sparse_mla_h16_fwd

        ((cache, slots),) = self.copies[0]
        arguments = self.q, cache.buffer.view(-1, cache.dim), slots, (slots >= 0).sum(1).int(), self.sinks, self.scale
        require_alike(cute_sparse_mla_h16_fwd(*arguments), self.run(self.copies[0]).out)
        return [lambda: cute_sparse_mla_h16_fwd(*arguments)]

    def flash_attention(self) -> Calls:
        """As the engines call it: each row is a sequence, whose pages hold one key. No RoPE is one of zeros."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        (rows, k), content, dim = self.copies[0][0][1].shape, self.q[..., :512], self.q.shape[2]
        rope = self.q[..., 512:] if dim > 512 else torch.zeros_like(self.q[..., :64])
        options = {"max_seqlen_q": 1, "cu_seqlens_q": torch.arange(rows + 1, dtype=torch.int32), "max_seqlen_k": k}
        options |= {"seqused_k": torch.full((rows,), k, dtype=torch.int32), "causal": True, "fa_version": 3}

        def run(sources: list) -> None:
            ((cache, slots),) = sources
            latents = cache.buffer.view(-1, 1, 1, dim)
            keys, values = latents[..., -64:], latents[..., :512]
            flash_attn_varlen_func(
                rope, keys, values, q_v=content, block_table=slots, softmax_scale=self.scale, **options
            )

        return each(run, self.copies)

    def case(self, name: str, floor: float | None, **peers) -> Case:
        return Case(name, each(self.run, self.copies), self.check, floor, peers)


def decode_case(rows: int, heads: int, k: int) -> Case:
    slots = picks(rows, 8192, k)
    problem = Problem(rows, heads, [[(cache_of(rows * 8192, 656), slots)] for _ in rotation(rows * k * 656)], True)
    floor = rows * k * max(656 / BYTES, 2 * heads * (576 + 512) / BF16_FLOP)
    more = {"flashinfer": problem.flashinfer} if heads == 8 else {}
    return problem.case(f"decode fp8 {rows} h={heads} k={k}", floor, flashmla=problem.flashmla_decode, **more)


def bf16_case(rows: int, heads: int, k: int = 2048) -> Case:
    slots = picks(rows, 8192, k)
    problem = Problem(rows, heads, [[(cache_of(rows * 8192, 576), slots)] for _ in rotation(rows * k * 1152)], False)
    floor = rows * k * max(1152 / BYTES, 2 * heads * (576 + 512) / BF16_FLOP)
    return problem.case(f"decode bf16 {rows} h={heads} k={k}", floor, flash_attention=problem.flash_attention)


def v4_case(rows: int, heads: int, k: int) -> Case:
    window, slots = torch.arange(rows * WINDOW, dtype=torch.int32).view(rows, WINDOW), picks(rows, 4096, k)
    keys = rows * (WINDOW + k)
    copies = [
        [(cache_of(rows * WINDOW, 584), window), (cache_of(rows * 4096, 584), slots)] for _ in rotation(keys * 584)
    ]
    problem, floor = Problem(rows, heads, copies, True), keys * max(584 / BYTES, 2 * heads * (512 + 512) / BF16_FLOP)
    return problem.case(f"decode v4 {rows} h={heads} k={WINDOW}+{k}", floor, flashmla=problem.flashmla_decode)


def prefill_case(rows: int, heads: int, k: int, width: int = 576) -> Case:
    problem = Problem(rows, heads, [[(cache_of(32768, width), picks(rows, 32768, k, shared=True))]], False)
    floor = 2 * rows * heads * k * (576 + 512) / BF16_FLOP
    kind, more = ("bf16", {"flash_attention": problem.flash_attention}) if width == 576 else ("fp8", {})
    return problem.case(f"prefill {kind} {rows} h={heads} k={k}", floor, flashmla=problem.flashmla_prefill, **more)


def overlapping_picks(rows: int, k: int, union: float | None) -> tuple[torch.Tensor, str]:
    """Four rows in a row choose about `union` × k keys. Also returns a name for that."""
    if union is None:
        return picks(rows, 32768, k, shared=True), "independent"
    return drifting_picks(rows, 32768, k, round(k * (union - 1) / 3)), f"{union} k"


def v4_prefill_case(k: int, union: float | None, rows: int = 4096) -> Case:
    """The window and the selection in one list, over keys that the engine has dequantised."""
    slots, name = overlapping_picks(rows, k, union)
    problem = Problem(rows, 16, [[(cache_of(32768, 512), slots)]], True)
    return problem.case(f"v4 {rows} h=16 k={k}, {name}", None, sglang=problem.sglang)


def v4_prefill_cases() -> Iterator[Case]:
    return (v4_prefill_case(WINDOW + k, union) for k in (512, 1024) for union in (2, None))


def overlapping_case(rows: int, heads: int, k: int, union: float | None, width: int = 576) -> Case:
    """Beside it, our time for the same rows one by one."""
    slots, name = overlapping_picks(rows, k, union)
    problem = Problem(rows, heads, [[(cache_of(32768, width), slots)]], False)

    row_by_row = under(lambda: problem.run(problem.copies[0]), groups, LEAST_ROWS=rows + 1)
    others = {"flashmla": problem.flashmla_prefill}
    if width == 576:
        others |= {"keysieve_unbundled": lambda: [row_by_row], "flash_attention": problem.flash_attention}
    return problem.case(f"{'bf16' if width == 576 else 'fp8'} {rows} h={heads} k={k}, {name}", None, **others)


def overlapping_cases() -> Iterator[Case]:
    yield from (overlapping_case(*shape) for shape in OVERLAPPING)


def cases() -> Iterator[Case]:
    decodes = (decode_case, DECODE), (bf16_case, DECODE_BF16), (v4_case, DECODE_V4)
    for make, shapes in (*decodes, (prefill_case, PREFILL)):
        yield from (make(*shape) for shape in shapes)


def packed_prefill_cases() -> Iterator[Case]:
    yield from (prefill_case(*shape, 656) for shape in PREFILL)


def wide_fp8_case(cache: ks.LatentCache, rows: int, heads: int, length: int, k: int = 2048) -> Case:
    """One request among others in a cache. The engines widen all its keys first, and here that is timed."""
    table = shuffled_table(1, len(cache.buffer) * PAGE_SIZE)[:, : length // PAGE_SIZE].contiguous()
    positions = torch.cat([picks(len(some), length, k, shared=True) for some in torch.arange(rows).split(1024)])
    positions = positions.sort().values
    slots = table[0, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    problem = Problem(rows, heads, [[(cache, slots)]], False)

    def flashmla() -> Calls:
        from vllm._custom_ops import cp_gather_and_upconvert_fp8_kv_cache as widen
        from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd as attend

        keys, start = torch.empty(length, 576, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
        pages = cache.buffer.view(-1, PAGE_SIZE, 656)
        return in_turn(
            [lambda: widen(pages, keys, table, start, 1)],
            [lambda: attend(problem.q, keys[:, None], positions[:, None], problem.scale)],
        )

    return problem.case(f"{rows} h={heads} of {length}", None, flashmla=flashmla)


def wide_fp8_cases() -> Iterator[Case]:
    cache = cache_of(1 << 20, 656)
    yield from (wide_fp8_case(cache, *shape) for shape in WIDE_FP8)


def padding_case(rows: int, live: int) -> Case:
    """2,048 slots of which `live` are keys, beside a list of just those."""
    slots, caches = picks(rows, 8192, live), [cache_of(rows * 8192, 656) for _ in rotation(rows * live * 656)]
    padded = torch.nn.functional.pad(slots, (0, 2048 - live), value=-1)
    wide, tight = (Problem(rows, 16, [[(cache, listed)] for cache in caches], True) for listed in (padded, slots))
    others = {"keysieve_tight": lambda: each(tight.run, tight.copies)}
    return Case(f"decode fp8 {rows} h=16 k={live}", each(wide.run, wide.copies), wide.check, None, others)


def padding_cases() -> Iterator[Case]:
    yield from (padding_case(*shape) for shape in PADDING)
