"""Generated caches, steps and lists for the soak, on torch's default device."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

import keysieve as ks

PAGES, PAGE_SIZE, K = 512, 128, 2048
SLOTS = PAGES * PAGE_SIZE


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype)


class Step(NamedTuple):
    """Requests with `counts` new rows, under a table for `capacity` keys. They share the caches' pages."""

    counts: tuple[int, ...]
    capacity: int

    @property
    def rows(self) -> int:
        return sum(self.counts)

    def batch(self) -> ks.Batch:
        requests, most = len(self.counts), max(self.counts)
        table = torch.randint(PAGES, (requests, self.capacity // PAGE_SIZE), dtype=torch.int32)
        lengths = torch.randint(self.capacity // 4, self.capacity, (requests,), dtype=torch.int32)
        if len(set(self.counts)) == 1:
            return ks.Batch(table, lengths)
        starts = torch.tensor([0, *itertools.accumulate(self.counts)], dtype=torch.int32)
        return ks.Batch(table, lengths, starts, max_queries=most)


STEPS = {
    "decode": Step((1,) * 4, 1 << 16),
    "wide decode": Step((1,) * 48, 1 << 14),
    "drafts": Step((3,) * 6, 1 << 15),
    "mixed": Step((1, 200, 0, 3, 1), 1 << 15),
    "prompt": Step((768,), 1 << 13),
    "long prompt": Step((1, 600, 2), 1 << 18),
    "long turn": Step((1, 150, 2), 1 << 19),
}


def slots(rows: int, k: int = K, among: int = SLOTS) -> Tensor:
    """Ascending and distinct. Among few keys, neighbouring rows share most of theirs."""
    stride = among // k
    return (torch.arange(k) * stride + torch.randint(stride, (rows, k)) * (torch.rand(rows, k) < 4 * k / among)).int()


def blocks(batch: ks.Batch, rows: int, kv_heads: int, k: int, block_size: int) -> Tensor:
    """Distinct, and mostly visible."""
    count = batch.capacity(PAGE_SIZE) // 4 // block_size
    return torch.rand(rows, kv_heads, count).argsort()[..., :k].sort().values.int()


class Caches:
    """One of each format, made when it is first asked for."""

    def __init__(self) -> None:
        self.index, self.latents, self.kv = functools.cache(_index), functools.cache(_latents), functools.cache(_kv)


def _index(format: str) -> ks.IndexCache:
    cache = ks.IndexCache.empty(PAGES, PAGE_SIZE, format=format)
    cache.write(torch.arange(SLOTS), normal(SLOTS, cache.dim))
    return cache


def _latents(format: str) -> ks.LatentCache:
    width = {"fp8_v32": 656, "fp8_v4": 584, "fp8_nope": 528}.get(format, 576)
    cache = ks.LatentCache.empty(PAGES, PAGE_SIZE, width, format=format)
    cache.write(torch.arange(SLOTS), normal(SLOTS, cache.dim))
    return cache


def _kv(dtype: torch.dtype) -> ks.KVCache:
    cache = ks.KVCache.empty(PAGES, PAGE_SIZE, 2, 128, dtype=dtype)
    cache.write(torch.arange(SLOTS), normal(SLOTS, 2, 128), normal(SLOTS, 2, 128))
    return cache
