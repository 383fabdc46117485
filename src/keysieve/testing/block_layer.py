"""A layer that selects blocks and attends to their keys and values, on generated tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

import keysieve as ks
from keysieve.runtime.sizes import ceil_div
from keysieve.testing.outcome import BLOCK_SIZE, Outcome, check_block_selection, check_paged_attention

DIM = 128
SCALE = DIM**-0.5


@dataclass(frozen=True)
class BlockModel:
    """One GPU's share when the model is served on eight: `heads` on one KV head, with its one index head."""

    k: int
    heads: int

    scale: ClassVar[float] = SCALE

    def layer(self, requests: int, tokens: int, hollow: bool = False) -> "_Layer":
        """A `hollow` layer's caches have one page, which is enough for `explain`."""
        return _Layer(self, requests, tokens, hollow)


class _Layer:
    """The caches of some requests, in shuffled pages of one block."""

    def __init__(self, preset: BlockModel, requests: int, tokens: int, hollow: bool) -> None:
        pages = requests * ceil_div(tokens, BLOCK_SIZE)
        self.preset, self.table = preset, torch.randperm(pages, dtype=torch.int32).view(requests, -1)
        self.index = ks.IndexCache.empty(1 if hollow else pages, BLOCK_SIZE, DIM, dtype=torch.bfloat16)
        self.cache = ks.KVCache.empty(1 if hollow else pages, BLOCK_SIZE, 1, DIM)

    def slots(self, positions: Tensor) -> Tensor:
        return (self.table.gather(1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE).flatten()

    def write(self, slots: Tensor, entries: Tensor) -> None:
        """`entries` [3, tokens, 1, dim] holds the index keys, the keys and the values."""
        self.index.write(slots, entries[0, :, 0])
        self.cache.write(slots, entries[1], entries[2])

    def fill(self, positions: Tensor) -> None:
        self.write(self.slots(positions), torch.randn(3, positions.numel(), 1, DIM))

    def step(self, new: int) -> "_Step":
        return _Step(self, new)


class _Step:
    """`new` tokens for each request, in buffers that stay in place, as a CUDA graph needs."""

    def __init__(self, layer: _Layer, new: int) -> None:
        rows, heads = len(layer.table) * new, layer.preset.heads
        self.layer, self.new = layer, new
        self.batch = ks.Batch(layer.table, torch.zeros(len(layer.table), dtype=torch.int32))
        shapes = [(rows, 1, DIM), (rows, heads, DIM), (3, rows, 1, DIM)]
        self.index_q, self.q, self.entries = (torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)
        self.slots = torch.empty(rows, dtype=torch.int64)
        self.blocks = torch.empty(rows, 1, layer.preset.k, dtype=torch.int32)
        self.state = ks.AttentionState(torch.empty_like(self.q), torch.empty(rows, heads))
        self.select = functools.partial(
            ks.select_blocks, self.index_q, layer.index, self.batch, layer.preset.k, out=self.blocks
        )
        self.attend = functools.partial(
            ks.block_attention, self.q, layer.cache, self.batch, self.blocks, scale=SCALE, out=self.state
        )

    def generate(self, length: int) -> None:
        """Fresh inputs for the last tokens of requests of this length."""
        for tensor in (self.index_q, self.q, self.entries):
            tensor.normal_()
        self.batch.lengths.fill_(length)
        self.positions = torch.arange(length - self.new, length, device=self.q.device).repeat(self.batch.requests, 1)
        self.slots[:] = self.layer.slots(self.positions)

    def stages(self) -> dict[str, Callable[[], object]]:
        return {
            "write": lambda: self.layer.write(self.slots, self.entries),
            "score and select": self.select,
            "attend and reduce": self.attend,
        }

    def chosen_positions(self) -> Tensor:
        """The visible positions of the selected blocks, ascending and then -1."""
        positions = (self.blocks.mT * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=self.q.device)).flatten(1)
        return torch.where((positions >= 0) & (positions <= self.positions.view(-1, 1)), positions, -1).int()

    def check(self, outcome: Outcome) -> None:
        check_block_selection(outcome, self.index_q, self.layer.index, self.batch, self.blocks)
        check_paged_attention(outcome, self.q, self.layer.cache, self.batch, self.blocks, SCALE, self.state.out)
