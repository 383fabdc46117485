"""A layer that selects pools of tokens and attends to those tokens, on generated tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve.runtime.sizes import ceil_div
from keysieve.testing.outcome import Outcome, check_paged_attention, check_selection

PAGE_SIZE, INDEX_DIM = 256, 128  # a page of tokens has a page of their pools' keys


@dataclass(frozen=True)
class PooledModel:
    """`heads` is one GPU's share when the model is served on eight. They have a latent, or one KV head of `kv_dim`."""

    index_heads: int
    index_format: str
    heads: int
    scale: float
    latent_format: str | None = None
    kv_dim: int = 0
    compression: int = 4  # tokens in a pool
    k: int = 512

    def caches(self, pages: int) -> tuple[ks.IndexCache, ks.LatentCache | ks.KVCache]:
        index = ks.IndexCache.empty(pages, PAGE_SIZE // self.compression, INDEX_DIM, format=self.index_format)
        if self.latent_format is None:
            return index, ks.KVCache.empty(pages, PAGE_SIZE, 1, self.kv_dim)
        return index, ks.LatentCache.empty(pages, PAGE_SIZE, format=self.latent_format)

    def layer(self, requests: int, tokens: int, hollow: bool = False) -> "_Layer":
        """A `hollow` layer's caches have one page, which is enough for `explain`."""
        return _Layer(self, requests, tokens, hollow)


class _Layer:
    """The caches of some requests, in shuffled pages."""

    def __init__(self, preset: PooledModel, requests: int, tokens: int, hollow: bool) -> None:
        pages = requests * ceil_div(tokens, PAGE_SIZE)
        self.preset, self.table = preset, torch.randperm(pages, dtype=torch.int32).view(requests, -1)
        self.index, self.cache = preset.caches(1 if hollow else pages)

    def batches(self, lengths: Tensor) -> tuple[ks.Batch, ks.Batch]:
        """Of the pools, and of the tokens."""
        return ks.Batch(self.table, lengths, compression=self.preset.compression), ks.Batch(self.table, lengths)

    def slots(self, lengths: Tensor, rows: int) -> Tensor:
        pools, tokens = self.batches(lengths)
        return torch.stack([pools.new_slots(rows, self.index.page_size), tokens.new_slots(rows, PAGE_SIZE)])

    def write(self, slots: Tensor, index_keys: Tensor, entries: Tensor) -> None:
        """`entries` [2, tokens, dim] holds the keys, and any values."""
        self.index.write(slots[0], index_keys)
        if isinstance(self.cache, ks.KVCache):
            self.cache.write(slots[1], entries[0, :, None], entries[1, :, None])
        else:
            self.cache.write(slots[1], entries[0])

    def fill(self, positions: Tensor) -> None:
        rows = positions.numel()
        self.write(
            self.slots(positions[:, -1] + 1, rows), torch.randn(rows, INDEX_DIM), torch.randn(2, rows, self.cache.dim)
        )

    def step(self, new: int) -> "_Step":
        return _Step(self, new)


class _Step:
    """`new` tokens for each request, in buffers that stay in place, as a CUDA graph needs."""

    def __init__(self, layer: _Layer, new: int) -> None:
        preset, rows, dim = layer.preset, len(layer.table) * new, layer.cache.dim
        self.layer, self.new = layer, new
        self.pools, self.batch = layer.batches(torch.zeros(len(layer.table), dtype=torch.int32))
        shapes = [(preset.index_heads, INDEX_DIM), (INDEX_DIM,), (preset.heads, dim)]
        self.index_q, self.index_keys, self.q = (torch.empty(rows, *shape, dtype=torch.bfloat16) for shape in shapes)
        self.weights, self.entries = torch.empty(rows, preset.index_heads), self.q.new_empty(2, rows, dim)
        self.slots, self.chosen = (
            torch.empty(2, rows, dtype=torch.int32),
            torch.empty(rows, preset.k, dtype=torch.int32),
        )
        self.state = ks.AttentionState(torch.empty_like(self.q), torch.empty(rows, preset.heads))
        self.select = functools.partial(
            ks.select_tokens,
            self.index_q,
            self.weights,
            layer.index,
            self.pools,
            preset.k,
            out=ks.Selection(self.chosen),
        )
        self._reach: dict[str, Any] = {"block_size": preset.compression, "tail": "unfinished"}
        options: dict[str, Any] = {"scale": preset.scale, "out": self.state, **self._reach}
        self.attend = functools.partial(ks.block_attention, self.q, layer.cache, self.batch, self.chosen, **options)

    def generate(self, length: int) -> None:
        """Fresh inputs for the last tokens of requests of this length."""
        for tensor in (self.index_q, self.index_keys, self.q, self.weights, self.entries):
            tensor.normal_()
        self.batch.lengths.fill_(length)
        self.slots[:] = self.layer.slots(self.batch.lengths, len(self.q))

    def stages(self) -> dict[str, Callable[[], object]]:
        return {
            "write": lambda: self.layer.write(self.slots, self.index_keys, self.entries),
            "score and select": self.select,
            "attend and reduce": self.attend,
        }

    def chosen_positions(self) -> Tensor:
        return self.chosen

    def check(self, outcome: Outcome) -> None:
        layer, blocks = self.layer, self.chosen[:, None]
        check_selection(outcome, self.index_q, self.weights, layer.index, self.pools, self.chosen)
        check_paged_attention(
            outcome, self.q, layer.cache, self.batch, blocks, layer.preset.scale, self.state.out, **self._reach
        )
