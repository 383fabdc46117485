"""What the soak runs. Together the cases reach every kernel, and a test holds them to that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat import deep_gemm, sglang
from keysieve.ops.queries.project import Linear, project_indexer
from keysieve.testing.soak.inputs import PAGE_SIZE, SLOTS, STEPS, Caches, K, blocks, normal, slots

Results = dict[str, Tensor | None]
Call = Callable[[], Results]
BF16, FP8, SCALE = torch.bfloat16, torch.float8_e4m3fn, 0.06


class Case(NamedTuple):
    """`make(caches, *options)` draws fresh inputs, and returns the call on them.

    Attributes:
        portable_too: whether a GPU with tuned kernels also runs it on the portable ones.
    """

    make: Callable[..., Call]
    options: Sequence[Any] = ()
    portable_too: bool = False

    @property
    def name(self) -> str:
        options = ", ".join(str(one).removeprefix("torch.") for one in self.options)
        return self.make.__name__ + (f" ({options})" if options else "")


def writes(_: Caches) -> Call:
    step = STEPS["mixed"]
    table, keys = torch.arange(4 * len(step.counts), dtype=torch.int32).view(-1, 4), normal(step.rows, 576)
    batch = ks.Batch(table, torch.full((len(table),), 256), step.batch().query_starts)

    def call() -> Results:
        new, pages, device = batch.new_slots(step.rows, 64), table.numel(), keys.device
        caches: list[Any] = [ks.LatentCache.empty(pages, 64, width, device=device) for width in (656, 584, 576)]
        caches += [ks.IndexCache.empty(pages, format=one, device=device) for one in ("fp8_index", "mxfp4_index")]
        for cache in caches:
            cache.write(new, keys[:, : cache.dim])
        return {"slots": new} | {cache.format: cache.buffer for cache in caches}

    return call


def queries(_: Caches) -> Call:
    rope, index_q, weights = normal(37, 16, 64), normal(37, 64, 128), normal(37, 64)
    arguments = rope, index_q, weights, torch.randint(512, (37,)), torch.randn(512, 64)
    names = "rotated", "prepared codes", "prepared weights", "codes", "weights"
    return lambda: dict(
        zip(names, (*ks.prepare_queries(*arguments), *ks.quantize_index_queries(index_q, weights)), strict=True)
    )


def indexer_projections(_: Caches) -> Call:
    linears = [Linear(normal(features, 2048), normal(features)) for features in (16 * 128, 128, 16)]
    arguments = normal(5, 2048), linears, normal(5, 128), normal(5, 128), torch.arange(-1, 63)
    return lambda: dict(zip(("q", "keys", "weights"), project_indexer(*arguments), strict=True))


def _indexer(caches: Caches, format: str, step: str) -> tuple[Tensor, Tensor, ks.IndexCache, ks.Batch]:
    """The second row's scores all tie, which defeats any threshold."""
    rows = STEPS[step].rows
    weights = torch.randn(rows, 64) * (torch.arange(rows)[:, None] != 1)
    return normal(rows, 64, 128), weights, caches.index(format), STEPS[step].batch()


def index_scores(caches: Caches, format: str, step: str) -> Call:
    q, weights, cache, batch = _indexer(caches, format, step)
    codes, folded = ks.quantize_index_queries(q, weights)
    return lambda: {"scores": ks.index_scores(codes, folded, cache, batch)}


def select_tokens(caches: Caches, format: str, step: str) -> Call:
    arguments = _indexer(caches, format, step)
    return lambda: ks.select_tokens(*arguments, K, return_scores=True)._asdict()


def select_with_like_heads(caches: Caches, format: str, heads: int) -> Call:
    """As a trained indexer's are, so that a bound can rule most keys out."""
    q, weights, cache, batch = _indexer(caches, format, "long prompt")
    q, weights = q[:, :heads] / 32 + normal(1, 1, 128), weights[:, :heads].abs()
    return lambda: ks.select_tokens(q, weights, cache, batch, K, return_scores=True)._asdict()


def select_from_packed_keys(caches: Caches) -> Call:
    """The same where each page has one key, as in training."""
    q, weights = normal(600, 32, 128) / 32 + normal(1, 1, 128), torch.rand(600, 32)
    batch = ks.Batch(
        torch.randint(SLOTS, (1, 1 << 18), dtype=torch.int32), torch.full((1,), 200_000, dtype=torch.int32)
    )
    cache = ks.IndexCache(caches.index("bf16").buffer.view(-1, 1, 128))
    return lambda: ks.select_tokens(q, weights, cache, batch, K, return_scores=True)._asdict()


def select_with_forced_keys(caches: Caches, step: str) -> Call:
    arguments = _indexer(caches, "bf16", step)
    return lambda: ks.select_tokens(*arguments, K, first=4, local=300, return_scores=True)._asdict()


def select_among_candidates(caches: Caches, step: str) -> Call:
    source, later = _indexer(caches, "mxfp4_index", step), normal(STEPS[step].rows, 64, 128)

    def call() -> Results:
        candidates = later.new_empty(len(later), K, dtype=torch.int32)
        first = ks.select_tokens(*source, 512, candidates_out=candidates)
        second = ks.select_tokens(later, *source[1:], 512, candidates=candidates)
        return {"candidates": candidates, "first positions": first.positions, "second positions": second.positions}

    return call


def contiguous_scores(_: Caches) -> Call:
    q, keys, starts = normal(64, 64, 128).to(FP8), (normal(8192, 128).to(FP8), torch.rand(8192)), torch.arange(64).int()
    arguments = q, keys, torch.randn(64, 64), starts, starts + 8000
    return lambda: {"scores": deep_gemm.fp8_mqa_logits(*arguments)}


def topk(_: Caches, rows: int, width: int, hint: str = "") -> Call:
    """A few rows are far longer than the others."""
    scores, lengths = torch.randn(rows, width), (width * torch.rand(rows).pow(8).clamp(min=0.05)).int()
    lengths[0] = width
    earlier = (scores + torch.randn(rows, width) / 4).topk(K).indices.int() if hint else None
    return lambda: ks.topk(scores, K, lengths=lengths, hint=earlier, return_scores=True)._asdict()


def sglangs_topk(_: Caches) -> Call:
    scores, lengths = torch.randn(32, 1 << 15), torch.randint(K, 1 << 15, (32,), dtype=torch.int32)

    def call() -> Results:
        out = lengths.new_empty(32, K)
        sglang.topk_transform_ragged_v2(scores, lengths, out_offsets=lengths, out_indices=out)
        return {"positions": out}

    return call


def select_blocks(caches: Caches, format: str, step: str) -> Call:
    arguments = normal(STEPS[step].rows, 4, 128), caches.index(format), STEPS[step].batch()
    return lambda: {"blocks": ks.select_blocks(*arguments, 16, first=1), "scores": ks.block_scores(*arguments)}


def sparse_attention(caches: Caches, format: str, rows: int, heads: int, keys: int = SLOTS) -> Call:
    """DeepSeek-V4's format comes with a window and sinks."""
    cache = caches.latents(format)
    q, listed = normal(rows, heads, cache.dim), slots(rows, K, keys)
    more: dict[str, Any] = {"extra": (cache, slots(rows, 128)), "sinks": torch.randn(heads)}
    return lambda: ks.sparse_attention(q, cache, listed, scale=SCALE, **more if format == "fp8_v4" else {})._asdict()


def grouped_query_attention(caches: Caches, keys: int) -> Call:
    """The last rows have little in common."""
    listed = torch.cat([slots(512, K, keys), torch.rand(100, SLOTS).topk(K).indices.int()])
    arguments = normal(len(listed), 8, 128), caches.kv(BF16), listed
    return lambda: ks.sparse_attention(*arguments, scale=SCALE)._asdict()


def pooled_attention(caches: Caches, step: str) -> Call:
    cache, batch, rows = caches.latents("fp8_nope"), STEPS[step].batch(), STEPS[step].rows
    arguments = normal(rows, 8, cache.dim), cache, batch, blocks(batch, rows, 1, 512, 4)
    return lambda: ks.block_attention(*arguments, scale=SCALE, block_size=4, tail="unfinished")._asdict()


def block_attention(caches: Caches, dtype: torch.dtype, step: str) -> Call:
    batch, rows = STEPS[step].batch(), STEPS[step].rows
    arguments = normal(rows, 32, 128), caches.kv(dtype), batch, blocks(batch, rows, 2, 16, PAGE_SIZE)
    return lambda: ks.block_attention(*arguments, scale=SCALE)._asdict()


def paged_attention(caches: Caches, step: str) -> Call:
    arguments = normal(STEPS[step].rows, 16, 128), caches.kv(BF16), STEPS[step].batch()
    return lambda: ks.paged_attention(*arguments, scale=SCALE)._asdict()


def merge_states(_: Caches) -> Call:
    outs, lses = normal(8, 37, 16, 512), torch.randn(8, 37, 16)
    return lambda: ks.merge_states(outs, lses)._asdict()


def _with_gradients(forward: Callable[..., Tensor], **inputs: Tensor) -> Call:
    def call() -> Results:
        leaves = {name: one.detach().requires_grad_() for name, one in inputs.items()}
        with torch.enable_grad():
            result = forward(**leaves)
            found = torch.autograd.grad(result, list(leaves.values()), result.detach())
        return dict(zip(["result", *(f"d_{name}" for name in leaves)], [result.detach(), *found], strict=True))

    return call


def latent_gradients(_: Caches, heads: int, keys: int) -> Call:
    listed = slots(128, 512, keys)
    return _with_gradients(
        lambda q, latents: ks.sparse_attention(q, ks.LatentCache(latents), listed, scale=SCALE).out,
        q=normal(128, heads, 576),
        latents=normal(keys, 1, 576),
    )


def frozen_latents(caches: Caches, format: str, heads: int) -> Call:
    cache, listed = caches.latents(format), slots(128, 512)
    return _with_gradients(lambda q: ks.sparse_attention(q, cache, listed, scale=SCALE).out, q=normal(128, heads, 576))


def kv_gradients(_: Caches, reach: str, dtype: torch.dtype, rows: int = 256, pages: int = 16) -> Call:
    batch = ks.Batch(torch.randperm(pages)[None], torch.full((1,), pages * PAGE_SIZE))
    keys: dict[str, list[Any]] = {
        "sparse": [slots(rows, 256, pages * PAGE_SIZE)],
        "block": [batch, blocks(batch, rows, 2, 3, PAGE_SIZE)],
        "paged": [batch],
    }
    k, v = normal(2, pages, PAGE_SIZE, 2, 128, dtype=dtype)
    attend, q = getattr(ks, f"{reach}_attention"), normal(rows, 32, 128, dtype=dtype)
    return _with_gradients(lambda q, k, v: attend(q, ks.KVCache(k, v), *keys[reach], scale=SCALE).out, q=q, k=k, v=v)


def indexer_loss(_: Caches, reach: str) -> Call:
    rows, keys = 128, 4096
    batch = ks.Batch(torch.arange(keys)[None], torch.full((1,), keys))
    listed = slots(rows, 512, keys) if reach == "sparse" else None
    teacher = normal(rows, 16, 576), ks.LatentCache(normal(keys, 1, 576)), batch, listed
    return _with_gradients(
        lambda q, weights, keys: ks.indexer_loss(q, weights, ks.IndexCache(keys), *teacher, scale=SCALE),
        q=normal(rows, 64, 128),
        weights=torch.randn(rows, 64) / 64,
        keys=normal(keys, 1, 128),
    )


def block_loss(_: Caches) -> Call:
    rows, pages = 256, 16
    batch = ks.Batch(torch.randperm(pages)[None], torch.full((1,), pages * PAGE_SIZE))
    cache = ks.KVCache(*normal(2, pages, PAGE_SIZE, 2, 128))
    teacher = normal(rows, 32, 128), cache, batch, blocks(batch, rows, 2, 3, PAGE_SIZE)
    return _with_gradients(
        lambda q, keys: ks.indexer_loss(q, None, ks.IndexCache(keys), *teacher, scale=SCALE, block_size=PAGE_SIZE),
        q=normal(rows, 2, 128) / 8,
        keys=normal(pages, PAGE_SIZE, 128),
    )


CASES = [
    Case(writes),
    Case(queries),
    Case(indexer_projections),
    Case(index_scores, ("fp8_index", "decode")),
    Case(index_scores, ("fp8_index", "drafts"), portable_too=True),
    Case(select_tokens, ("fp8_index", "decode"), portable_too=True),
    Case(select_tokens, ("fp8_index", "mixed"), portable_too=True),
    *(Case(select_tokens, ("fp8_index", step)) for step in ("wide decode", "long prompt", "long turn")),
    *(Case(select_tokens, (format, step)) for format in ("bf16", "mxfp4_index") for step in ("decode", "mixed")),
    *(Case(select_with_like_heads, one) for one in (("fp8_index", 64), ("fp8_index", 32), ("e4m3", 16), ("bf16", 32))),
    Case(select_from_packed_keys),
    *(Case(select_with_forced_keys, (step,)) for step in ("decode", "mixed")),
    Case(select_among_candidates, ("drafts",)),
    Case(contiguous_scores, portable_too=True),
    Case(topk, (2, 1 << 17), portable_too=True),
    Case(topk, (24, 1 << 20), portable_too=True),  # bitmaps
    Case(topk, (70, 1 << 18)),  # outliers
    Case(topk, (200, 1 << 15, "hinted")),
    Case(topk, (300, 1 << 12)),
    Case(sglangs_topk),
    Case(select_blocks, ("bf16", "decode"), portable_too=True),
    Case(select_blocks, ("bf16", "mixed")),
    Case(select_blocks, ("fp8_index", "drafts")),
    Case(sparse_attention, ("fp8_v32", 4, 16), portable_too=True),
    Case(sparse_attention, ("fp8_v32", 200, 16)),
    Case(sparse_attention, ("fp8_v32", 16, 128)),
    Case(sparse_attention, ("fp8_v32", 640, 16, 4096)),  # query groups
    Case(sparse_attention, ("fp8_v32", 640, 64, 8192)),  # dequantised
    Case(sparse_attention, ("fp8_v4", 6, 64), portable_too=True),
    Case(sparse_attention, ("e4m3", 16, 16)),
    Case(sparse_attention, ("bf16", 1, 16)),
    Case(sparse_attention, ("bf16", 8, 64)),
    Case(sparse_attention, ("bf16", 200, 128), portable_too=True),  # persistent CTAs
    Case(sparse_attention, ("bf16", 640, 8, 4096)),
    Case(grouped_query_attention, (8192,), portable_too=True),
    Case(pooled_attention, ("drafts",)),
    Case(block_attention, (BF16, "decode"), portable_too=True),
    Case(block_attention, (FP8, "wide decode")),
    *(Case(block_attention, (dtype, "prompt")) for dtype in (BF16, FP8)),
    Case(paged_attention, ("decode",)),
    Case(paged_attention, ("mixed",)),
    Case(merge_states),
    Case(latent_gradients, (16, 2048), portable_too=True),  # dKV in shared memory
    Case(latent_gradients, (128, 8192)),
    Case(latent_gradients, (64, 2048)),
    Case(frozen_latents, ("fp8_v32", 64)),
    Case(kv_gradients, ("block", BF16)),
    Case(kv_gradients, ("paged", BF16), portable_too=True),
    Case(kv_gradients, ("paged", BF16, 200, 160)),  # more CTAs that take turns than run at once
    Case(kv_gradients, ("sparse", torch.float16)),
    Case(indexer_loss, ("sparse",), portable_too=True),
    Case(block_loss),
    Case(indexer_loss, ("warm-up",), portable_too=True),
]
