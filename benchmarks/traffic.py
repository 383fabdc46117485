"""A server's steps for one layer, of any size, on zeroed tensors. They show which kernels traffic can reach."""

import functools
import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

import torch

import keysieve as ks
from keysieve.runtime.sizes import ceil_div
from keysieve.testing import block_layer, pooled_layer, token_layer
from keysieve.testing.outcome import BLOCK_SIZE
from keysieve.testing.presets import PRESETS

Calls = list[functools.partial[Any]]

_PAGES = 64
_MOST_REQUESTS, _MOST_DRAFT_ROWS, _MOST_NEW_TOKENS, _MOST_TOKENS = 512, 8, 8192, 1 << 20


class Traffic:
    """The caches of one of `PRESETS`, on torch's default device. All requests share their few pages."""

    def __init__(self, model: str) -> None:
        self._model = preset = PRESETS[model]
        if isinstance(preset, token_layer.TokenModel):
            self._index = ks.IndexCache.empty(_PAGES, token_layer.PAGE_SIZE, format=preset.index_format)
            self._latents = ks.LatentCache.empty(_PAGES, token_layer.PAGE_SIZE, preset.width)
        elif isinstance(preset, pooled_layer.PooledModel):
            self._index, self._pooled = preset.caches(_PAGES)
        else:
            self._index = ks.IndexCache.empty(_PAGES, BLOCK_SIZE, block_layer.DIM, dtype=torch.bfloat16)
            self._kv = ks.KVCache.empty(_PAGES, BLOCK_SIZE, 1, block_layer.DIM)

    def first_steps(self) -> Calls:
        """One of each kind: a decode step, whose requests have equal rows, and a ragged one."""
        return self.step([1], [1], 1, ragged=False) + self.step([1], [1], 1, ragged=True)

    def random_step(self, rng: random.Random) -> Calls:
        """Sizes are log-uniform, so that small ones are as likely as large ones."""

        def size(most: int) -> int:
            return round(math.pow(most, rng.random()))

        requests, ragged = size(_MOST_REQUESTS), rng.random() < 0.5
        counts = [size(_MOST_DRAFT_ROWS)] * requests
        if ragged:
            counts = [size(_MOST_NEW_TOKENS // requests) for _ in counts]
        longest = size(_MOST_TOKENS // 8)
        lengths = [count + rng.randrange(longest) for count in counts]
        return self.step(counts, lengths, max(*lengths, size(_MOST_TOKENS)), ragged)

    def step(self, counts: Sequence[int], lengths: Sequence[int], capacity: int, ragged: bool) -> Calls:
        """The calls for requests with these new rows and lengths, under a table for `capacity` tokens."""
        preset, rows = self._model, sum(counts)
        compression = 1 if isinstance(preset, block_layer.BlockModel) else preset.compression
        columns = ceil_div(capacity, compression * self._index.page_size)
        batch = ks.Batch(
            torch.randint(_PAGES, (len(counts), columns), dtype=torch.int32),
            torch.tensor(lengths, dtype=torch.int32),
            torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32) if ragged else None,
            max_queries=max(counts),
            compression=compression,
        )
        call, zeros = functools.partial, functools.partial(torch.zeros, rows, dtype=torch.bfloat16)
        new, dim = torch.full((rows,), -1), self._index.dim
        write_index = call(self._index.write, new, zeros(dim))
        if isinstance(preset, block_layer.BlockModel):
            blocks = zeros(1, preset.k, dtype=torch.int32)
            return [
                write_index,
                call(self._kv.write, new, zeros(1, dim), zeros(1, dim)),
                call(ks.select_blocks, zeros(1, dim), self._index, batch, preset.k, out=blocks),
                call(ks.block_attention, zeros(preset.heads, dim), self._kv, batch, blocks, scale=block_layer.SCALE),
            ]
        chosen = zeros(preset.k, dtype=torch.int32)
        select = call(
            ks.select_tokens, zeros(preset.index_heads, dim), zeros(preset.index_heads), self._index, batch, preset.k
        )
        if isinstance(preset, pooled_layer.PooledModel):
            cache, tokens = (
                self._pooled,
                ks.Batch(batch.page_table, batch.lengths, batch.query_starts, max_queries=max(counts)),
            )
            entries = [zeros(1, cache.dim)] * 2 if isinstance(cache, ks.KVCache) else [zeros(cache.dim)]
            attend = call(ks.block_attention, zeros(preset.heads, cache.dim), cache, tokens, chosen, scale=preset.scale)
            return [
                write_index,
                call(cache.write, new, *entries),
                call(select, out=ks.Selection(chosen)),
                call(attend, block_size=compression, tail="unfinished"),
            ]
        latents, candidates = self._latents, zeros(preset.candidates, dtype=torch.int32)
        levels: list[dict[str, Any]] = (
            [{"candidates_out": candidates}, {"candidates": candidates}] if preset.candidates else [{}]
        )
        extra = (latents, zeros(preset.window, dtype=torch.int32)) if preset.window else None
        return [
            write_index,
            call(latents.write, new, zeros(latents.dim)),
            *(call(select, out=ks.Selection(slots=chosen), **level) for level in levels),
            call(
                ks.sparse_attention, zeros(preset.heads, latents.dim), latents, chosen, scale=preset.scale, extra=extra
            ),
        ]
