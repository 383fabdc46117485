"""A layer that selects tokens and attends to their latents, on generated tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve.ops.attention.reference import Source
from keysieve.runtime.sizes import ceil_div
from keysieve.testing.outcome import Outcome, check_attention, check_candidates, check_selection

PAGE_SIZE = 64
INDEX_DIM = 128


@dataclass(frozen=True)
class TokenModel:
    """`heads` is one GPU's share when the model is served on eight."""

    index_heads: int
    k: int
    heads: int
    width: int
    scale: float
    compression: int = 1
    window: int = 0  # recent raw tokens; models with a window have sinks too
    index_format: str = "fp8_index"
    candidates: int = 0  # blocks, which an earlier layer nominates

    def layer(self, requests: int, tokens: int, hollow: bool = False) -> "_Layer":
        """A `hollow` layer's caches have one page, which is enough for `explain`."""
        return _Layer(self, requests, tokens, hollow)


class _Layer:
    """The caches of some requests, in shuffled pages."""

    def __init__(self, preset: TokenModel, requests: int, tokens: int, hollow: bool) -> None:
        pages = ceil_div(tokens, preset.compression * PAGE_SIZE)
        self.preset, self.tokens = preset, tokens
        self.table = torch.randperm(requests * pages, dtype=torch.int32).view(requests, pages)
        self.index = ks.IndexCache.empty(1 if hollow else requests * pages, PAGE_SIZE, format=preset.index_format)
        self.latents = ks.LatentCache.empty(1 if hollow else requests * pages, PAGE_SIZE, preset.width)
        self.raw = ks.LatentCache.empty(requests, tokens, preset.width) if preset.window else None
        self.sinks = torch.randn(preset.heads) if preset.window else None

    def slots(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """For token positions [requests, n]: the slot of the key that each completes, or -1, and its raw slot."""
        compression = self.preset.compression
        key = positions // compression
        slots = self.table.gather(1, key // PAGE_SIZE) * PAGE_SIZE + key % PAGE_SIZE
        raw_slots = positions + self.tokens * torch.arange(len(positions))[:, None]
        return torch.where((positions + 1) % compression == 0, slots, -1).flatten(), raw_slots.flatten()

    def write(self, slots: Tensor, raw_slots: Tensor, index_keys: Tensor, keys: Tensor) -> None:
        self.index.write(slots, index_keys)
        self.latents.write(slots, keys)
        if self.raw is not None:
            self.raw.write(raw_slots, keys)

    def fill(self, positions: Tensor) -> None:
        slots, raw_slots = self.slots(positions)
        self.write(slots, raw_slots, torch.randn(len(slots), INDEX_DIM), torch.randn(len(slots), self.latents.dim))

    def step(self, new: int) -> "_Step":
        return _Step(self, new)


class _Step:
    """`new` tokens for each request, in buffers that stay in place, as a CUDA graph needs."""

    def __init__(self, layer: _Layer, new: int) -> None:
        preset, requests = layer.preset, len(layer.table)
        rows, dim = requests * new, layer.latents.dim
        self.layer, self.new = layer, new
        self.batch = ks.Batch(layer.table, torch.zeros(requests, dtype=torch.int32), compression=preset.compression)
        shapes = [(preset.index_heads, INDEX_DIM), (preset.index_heads,), (INDEX_DIM,), (preset.heads, dim), (dim,)]
        self.inputs = [torch.empty(rows, *shape, dtype=torch.bfloat16) for shape in shapes]
        self.index_q, self.weights, self.index_keys, self.q, self.keys = self.inputs
        self.key_slots, self.raw_slots = torch.empty(2, rows, dtype=torch.int64)
        self.positions, self.slots = torch.empty(2, rows, preset.k, dtype=torch.int32).unbind()
        self.window = torch.empty(rows, preset.window, dtype=torch.int32)
        out = torch.empty(rows, preset.heads, 512, dtype=torch.bfloat16)
        self.state = ks.AttentionState(out, torch.empty(rows, preset.heads))
        self.sources: list[Source] = [(layer.latents, self.slots)]
        if layer.raw is not None:
            self.sources.append((layer.raw, self.window))
        chosen, extra = ks.Selection(self.positions, self.slots), self.sources[1] if preset.window else None
        self.candidates = torch.empty(rows, preset.candidates, dtype=torch.int32) if preset.candidates else None
        indexer: Any = (layer.index, self.batch, preset.k)
        self.select = functools.partial(
            ks.select_tokens, self.index_q, self.weights, *indexer, candidates=self.candidates, out=chosen
        )
        if self.candidates is not None:
            self.source_q = torch.empty_like(self.index_q)
            self.inputs.append(self.source_q)
            self.nominate = functools.partial(
                ks.select_tokens, self.source_q, self.weights, *indexer, candidates_out=self.candidates, out=chosen
            )
        options: dict[str, Any] = {"scale": preset.scale, "sinks": layer.sinks, "extra": extra, "out": self.state}
        self.attend = functools.partial(ks.sparse_attention, self.q, layer.latents, self.slots, **options)

    def generate(self, length: int) -> None:
        """Fresh inputs for the last tokens of requests of this length."""
        for tensor in self.inputs:
            tensor.normal_()
        self.batch.lengths.fill_(length)
        with self.q.device:
            positions = torch.arange(length - self.new, length).expand(self.batch.requests, -1)
            self.key_slots[:], self.raw_slots[:] = self.layer.slots(positions)
            back = torch.arange(self.layer.preset.window)
        self.window[:] = torch.where(back <= positions.reshape(-1, 1), self.raw_slots[:, None] - back, -1)

    def stages(self) -> dict[str, Callable[[], object]]:
        return {
            "write": lambda: self.layer.write(self.key_slots, self.raw_slots, self.index_keys, self.keys),
            **({} if self.candidates is None else {"nominate, in an earlier layer": self.nominate}),
            "score and select": self.select,
            "attend and reduce": self.attend,
        }

    def chosen_positions(self) -> Tensor:
        return self.positions

    def check(self, outcome: Outcome) -> None:
        layer = self.layer
        check_selection(outcome, self.index_q, self.weights, layer.index, self.batch, self.positions, self.candidates)
        if self.candidates is not None:
            check_candidates(outcome, self.source_q, self.weights, layer.index, self.batch, self.candidates)
        check_attention(outcome, self.q, self.sources, layer.preset.scale, layer.sinks, self.state.out)
