"""Attention's backward pass, on the shapes for which cuDNN publishes times and on MiniMax-M3's; the indexer's loss."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import keysieve as ks
from benchmarks.attention import picks
from benchmarks.timing import (
    BF16_FLOP,
    Calls,
    Case,
    filled,
    require_alike,
    require_within_limits,
    without_default_device,
)
from keysieve import reference
from keysieve.testing.outcome import Outcome, elapsed, relative_error, some_rows

TOKENS, HEADS, K = (4096, 16384, 32768), (16, 64, 128), 2048
BLOCK_SIZE, BLOCKS, KV_HEADS, GROUP, DIM = 128, 16, 4, 16, 128
INDEX_HEADS = 64


def median_microseconds(calls: Calls) -> float:
    """Of 3 runs of 3 eager calls, after one call that compiles. A call of over a second is timed once."""

    def three() -> None:
        for _ in range(3):
            calls[0]()

    with without_default_device():
        first = elapsed(calls[0])[1]
        if first > 1e6 and (second := elapsed(calls[0])[1]) > 1e6:
            return round(second, 1)
        return round(statistics.median(elapsed(three)[1] for _ in range(3)) / 3, 1)


def _leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]


def _backward(out: Tensor, inputs: list[Tensor], d_out: Tensor) -> Calls:
    return [lambda: torch.autograd.grad(out, inputs, d_out.view(out.shape), retain_graph=True)]


def _case(
    shape: str, out: Tensor, inputs: list[Tensor], one_row: Callable[..., Tensor], flop: float, by_row: int = 1
) -> Case:
    """The first `by_row` inputs have rows. `one_row` takes a row, its part of those, and the others, on the CPU."""
    d_out, rows = torch.randn_like(out), some_rows(len(out))

    def check() -> None:
        few = torch.zeros_like(d_out)
        few[rows] = d_out[rows]
        got, given = (
            [one.detach()[rows if n < by_row else ...].cpu().float() for n, one in enumerate(tensors)]
            for tensors in (_backward(out, inputs, few)[0](), inputs)
        )
        with torch.device("cpu"):
            leaves = [one.requires_grad_() for one in given]
            exact = torch.stack([one_row(*own, *leaves[by_row:]) for own in zip(rows, *leaves[:by_row], strict=True)])
            wanted = torch.autograd.grad(exact, leaves, d_out[rows].cpu().double())
        found = Outcome("")
        errors = [relative_error(*pair) for pair in zip(got, wanted, strict=True)]
        found.errors["attention_error"] = float(torch.tensor(errors).max())
        require_within_limits(found)

    return Case(shape, _backward(out, inputs, d_out), check, flop / BF16_FLOP, timer=median_microseconds)


def _random_lists(tokens: int, k: int) -> Tensor:
    return torch.cat([picks(len(rows), tokens, k, shared=True) for rows in torch.arange(tokens).split(4096)])


def _grouped(tokens: int) -> tuple[list[Tensor], ks.Batch]:
    pages = tokens // BLOCK_SIZE
    inputs = _leaves((tokens, KV_HEADS * GROUP, DIM), *[(pages, BLOCK_SIZE, KV_HEADS, DIM)] * 2)
    return inputs, ks.Batch(torch.arange(pages)[None], torch.tensor([tokens]))


def latent_case(tokens: int, heads: int, k: int = K) -> Case:
    """Each row lists k keys at random. The floor counts five products. cuDNN has a sink, which is given no mass."""
    inputs, scale = _leaves((tokens, heads, 576), (tokens, 1, 576)), 576**-0.5
    slots = _random_lists(tokens, k)

    def one_row(row: int, q: Tensor, keys: Tensor) -> Tensor:
        return reference.attend(q, [(ks.LatentCache(keys), slots[row].cpu())], scale).out

    def cudnn(deterministic: bool) -> Calls:
        from cudnn import DSA

        q, keys, d_out = inputs[0].detach(), inputs[1].detach()[:, 0], torch.randn_like(out)
        given = q, keys, out.detach(), d_out, lse.detach(), torch.full((heads,), -1e4), slots, scale
        calls = [lambda: DSA.sparse_attention_backward_wrapper(*given, deterministic=deterministic)]
        require_alike(calls[0]()["dkv"], _backward(out, inputs, d_out)[0]()[1][:, 0])
        return calls

    out, lse = ks.sparse_attention(inputs[0], ks.LatentCache(inputs[1]), slots, scale=scale)
    flop = 2 * tokens * heads * k * (3 * 576 + 2 * 512)
    case = _case(f"latent {tokens} h={heads} k={k}", out, inputs, one_row, flop)
    case.others |= {"cudnn": partial(cudnn, False), "cudnn_deterministic": partial(cudnn, True)}
    return case


def frozen_case(tokens: int, heads: int, format: str, k: int = K) -> Case:
    """The same for dQ alone, which counts three products."""
    inputs, slots, scale = _leaves((tokens, heads, 576)), _random_lists(tokens, k), 576**-0.5
    cache = filled(ks.LatentCache.empty(tokens, 1, 576 if format == "bf16" else None, format=format))

    def one_row(row: int, q: Tensor) -> Tensor:
        return reference.attend(q, [(ks.LatentCache(cache.buffer.cpu(), format), slots[row].cpu())], scale).out

    out, flop = ks.sparse_attention(inputs[0], cache, slots, scale=scale).out, 2 * tokens * heads * k * (2 * 576 + 512)
    return _case(f"latent {tokens} h={heads} k={k}, frozen {format}", out, inputs, one_row, flop)


def _causal_blocks(tokens: int) -> tuple[Tensor, int]:
    """A row takes its own block, and others at random. Also gives the keys in all the blocks that are seen."""
    pages, own = tokens // BLOCK_SIZE, (torch.arange(tokens) // BLOCK_SIZE)[:, None, None]
    ranks = torch.rand(tokens, KV_HEADS, pages) + (torch.arange(pages) == own) - 2 * (torch.arange(pages) > own)
    blocks = ranks.topk(min(BLOCKS, pages)).indices.sort().values.int()  # any that it does not see come last
    return blocks, int((blocks <= own).sum()) * BLOCK_SIZE


def block_case(tokens: int) -> Case:
    (inputs, batch), (blocks, pairs), scale = _grouped(tokens), _causal_blocks(tokens), DIM**-0.5
    table = batch.page_table[0]

    def one_row(row: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return reference.attend_blocks(
            q, ks.KVCache(k, v), table.cpu(), row + 1, blocks[row].cpu(), BLOCK_SIZE, scale
        ).out

    def flash_linear_attention() -> Calls:
        from fla.ops.nsa.parallel import parallel_nsa

        theirs = [one.detach().view(1, tokens, -1, DIM).requires_grad_() for one in inputs]
        out = parallel_nsa(*theirs, block_indices=blocks[None], block_size=BLOCK_SIZE, scale=scale)
        return _backward(out, theirs, torch.randn_like(out))

    out = ks.block_attention(inputs[0], ks.KVCache(*inputs[1:]), batch, blocks, scale=scale).out
    flop = 2 * pairs * GROUP * 5 * DIM
    case = _case(f"block {tokens} h={KV_HEADS * GROUP}", out, inputs, one_row, flop)
    case.others["flash_linear_attention"] = flash_linear_attention
    return case


def dense_case(tokens: int) -> Case:
    """Causal."""
    (inputs, batch), scale = _grouped(tokens), DIM**-0.5

    def one_row(row: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return reference.attend_window(q, ks.KVCache(k, v), batch.page_table[0].cpu(), row + 1, tokens, scale).out

    def torch_sdpa() -> Calls:
        theirs = [one.detach().view(1, tokens, -1, DIM).transpose(1, 2).requires_grad_() for one in inputs]
        out = scaled_dot_product_attention(*theirs, is_causal=True, scale=scale, enable_gqa=True)
        return _backward(out, theirs, torch.randn_like(out))

    out = ks.paged_attention(inputs[0], ks.KVCache(*inputs[1:]), batch, scale=scale).out
    flop = tokens * (tokens + 1) * KV_HEADS * GROUP * 5 * DIM
    case = _case(f"dense {tokens} h={KV_HEADS * GROUP}", out, inputs, one_row, flop)
    case.others["torch_sdpa"] = torch_sdpa
    return case


def loss_case(tokens: int, heads: int, k: int | None = K, kv_heads: int = 0, index_heads: int = INDEX_HEADS) -> Case:
    """The loss and then its gradients, over k random keys or all before a row. The floor counts each product once.

    The cache holds latents, unless it has `kv_heads`.
    """
    inputs, dim = _leaves((tokens, index_heads, DIM), (tokens, index_heads), (tokens, 1, DIM)), DIM if kv_heads else 576
    inputs[1].detach().mul_((index_heads * DIM) ** -0.5)
    q, keys = (one.detach() for one in _leaves((tokens, heads, dim), (tokens, 1, kv_heads or 1, dim)))

    def cache_of(keys: Tensor) -> ks.KVCache | ks.LatentCache:
        return ks.KVCache(keys, keys) if kv_heads else ks.LatentCache(keys[:, 0])

    batch, cache, scale = ks.Batch.packed(torch.tensor([0, tokens])), cache_of(keys), dim**-0.5
    slots = None if k is None else _random_lists(tokens, k)
    lse = (
        ks.paged_attention(q, cache, batch, scale=scale)
        if slots is None
        else ks.sparse_attention(q, cache, slots, scale=scale)
    ).lse

    def loss() -> Tensor:
        return ks.indexer_loss(*inputs[:2], ks.IndexCache(inputs[2]), q, cache, batch, slots, scale=scale, lse=lse)

    def one_row(row: int, index_q: Tensor, weights: Tensor, index: Tensor) -> Tensor:
        own = torch.arange(row + 1) if slots is None else slots[row].cpu()
        teacher = q[row].cpu(), cache_of(keys.cpu())
        return reference.indexer_loss(index_q, weights, ks.IndexCache(index), *teacher, own, scale)

    flop = tokens * (tokens + 1 if k is None else 2 * k) * (heads * dim + 3 * index_heads * DIM)
    shape = f"loss {tokens} h={heads}{f'/{kv_heads} index={index_heads}' * bool(kv_heads)} k={k or 'all'}"
    case = _case(shape, loss(), inputs, one_row, flop, by_row=2)
    case.calls = [lambda: torch.autograd.grad(loss().mean(), inputs)]
    return case


def block_loss_case(tokens: int) -> Case:
    """The same in MiniMax-M3's form."""
    (given, batch), (blocks, pairs), scale = _grouped(tokens), _causal_blocks(tokens), DIM**-0.5
    (q, k, v), inputs = (
        (one.detach() for one in given),
        _leaves((tokens, KV_HEADS, DIM), (len(given[1]), BLOCK_SIZE, DIM)),
    )
    cache = ks.KVCache(k, v)
    options = {"scale": scale, "lse": ks.block_attention(q, cache, batch, blocks, scale=scale).lse}

    def loss() -> Tensor:
        student = inputs[0], None, ks.IndexCache(inputs[1])
        return ks.indexer_loss(*student, q, cache, batch, blocks, block_size=BLOCK_SIZE, **options)

    def one_row(row: int, index_q: Tensor, index: Tensor) -> Tensor:
        own = (blocks[row, :, :, None].cpu() * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten(1)
        teacher = q[row].cpu(), ks.KVCache(k.cpu(), v.cpu()), own.where(own <= row, -1), scale
        return reference.indexer_loss(index_q, None, ks.IndexCache(index), *teacher)

    case = _case(f"loss {tokens} h={q.shape[1]} blocks", loss(), inputs, one_row, 2 * pairs * (GROUP + 3) * DIM)
    case.calls = [lambda: torch.autograd.grad(loss().mean(), inputs)]
    return case


def warm_up_cases() -> Iterator[Case]:
    """The grouped-query shape is Qwen3-8B's, with the indexer that `add_indexers` gives it."""
    yield from (loss_case(tokens, 64, None) for tokens in TOKENS)
    yield loss_case(16384, 128, None)
    yield from (loss_case(tokens, 32, None, 8, 16) for tokens in (8192, 32768))


def cases() -> Iterator[Case]:
    yield from (latent_case(tokens, heads) for tokens in TOKENS for heads in HEADS)
    yield from (make(tokens) for make in (block_case, dense_case) for tokens in TOKENS)
    yield from (loss_case(tokens, 64) for tokens in TOKENS)
    yield from (block_loss_case(tokens) for tokens in TOKENS)
    yield from (frozen_case(16384, 64, format) for format in ("bf16", "fp8_v32"))
