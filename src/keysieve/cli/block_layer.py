"""A layer that selects blocks and attends to their keys and values, on generated tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import keysieve as ks
from keysieve.attention.hopper.launch import entries_of
from keysieve.attention.hopper.plan import plan_hopper
from keysieve.attention.paged.plan import Reach, plan_paged
from keysieve.cli.describe import REFERENCE, names_of
from keysieve.cli.outcome import BLOCK_SIZE, Outcome, check_block_selection, check_paged_attention
from keysieve.indexer.blocks.plan import plan_blocks, rows_per_pass
from keysieve.indexer.scratch import DEFAULT_SCRATCH_BYTES
from keysieve.runtime import device as devices
from keysieve.runtime.sizes import ceil_div
from keysieve.selection.plan import plan_topk

DIM = 128
SCALE = DIM**-0.5


@dataclass(frozen=True)
class BlockModel:
    """One GPU's share when the model is served on eight: `heads` on one KV head, with its one index head."""

    k: int
    heads: int

    def kernels(self, device: torch.device, requests: int, new: int, tokens: int) -> dict[str, str]:
        gpu = devices.gpu_of(device)
        if gpu is None:
            return REFERENCE
        rows, blocks = requests * new, ceil_div(tokens, BLOCK_SIZE)
        capacity, reach = blocks * BLOCK_SIZE, Reach(BLOCK_SIZE, self.k)
        entries = entries_of(gpu, ks.KVCache.empty(1, BLOCK_SIZE, 1, DIM, device="cpu"))
        at_once = rows_per_pass(rows, 1, capacity, BLOCK_SIZE, self.k, DEFAULT_SCRATCH_BYTES)
        return names_of(
            plan_blocks(gpu, at_once, new, 1, DIM, capacity, BLOCK_SIZE),
            plan_topk(gpu, at_once, blocks, self.k - 1),
            plan_hopper(gpu, entries, rows, self.heads, 1, self.k * BLOCK_SIZE)
            if entries
            else plan_paged(gpu, rows, new, self.heads, 1, (DIM, DIM), capacity, BLOCK_SIZE, reach),
        )

    def layer(self, requests: int, tokens: int) -> "_Layer":
        return _Layer(self, requests, tokens)


class _Layer:
    """The caches of some requests, in shuffled pages of one block."""

    def __init__(self, preset: BlockModel, requests: int, tokens: int) -> None:
        pages = requests * ceil_div(tokens, BLOCK_SIZE)
        self.preset, self.table = preset, torch.randperm(pages, dtype=torch.int32).view(requests, -1)
        self.index = ks.IndexCache.empty(pages, BLOCK_SIZE, DIM, dtype=torch.bfloat16)
        self.cache = ks.KVCache.empty(pages, BLOCK_SIZE, 1, DIM)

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

    def generate(self, length: int) -> None:
        """Fresh inputs for the last tokens of requests of this length."""
        for tensor in (self.index_q, self.q, self.entries):
            tensor.normal_()
        self.batch.lengths.fill_(length)
        self.positions = torch.arange(length - self.new, length, device=self.q.device).repeat(self.batch.requests, 1)
        self.slots[:] = self.layer.slots(self.positions)

    def stages(self) -> dict[str, Callable[[], object]]:
        layer, batch, blocks = self.layer, self.batch, self.blocks
        return {
            "write": lambda: layer.write(self.slots, self.entries),
            "score and select": lambda: ks.select_blocks(self.index_q, layer.index, batch, layer.preset.k, out=blocks),
            "attend and reduce": lambda: ks.block_attention(
                self.q, layer.cache, batch, blocks, scale=SCALE, out=self.state
            ),
        }

    def chosen_positions(self) -> Tensor:
        """The visible positions of the selected blocks, ascending and then -1."""
        positions = (self.blocks.mT * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=self.q.device)).flatten(1)
        return torch.where((positions >= 0) & (positions <= self.positions.view(-1, 1)), positions, -1).int()

    def check(self, outcome: Outcome) -> None:
        check_block_selection(outcome, self.index_q, self.layer.index, self.batch, self.blocks)
        check_paged_attention(outcome, self.q, self.layer.cache, self.batch, self.blocks, SCALE, self.state.out)
