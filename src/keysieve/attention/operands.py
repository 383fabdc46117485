"""Checking queries against a cache, and describing both to the attention core."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve import checks
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.caches.plain import storage
from keysieve.runtime.device import Gpu
from keysieve.runtime.sizes import power_of_two_above

_LATENT_TAIL = 64


class Shape(NamedTuple):
    kv_heads: int
    group: int
    head_block: int
    keys: int
    main: int
    main_block: int
    tail: int
    value_dim: int
    value_block: int
    tail_is_value: bool
    native_fp8: bool


def kv_heads_of(cache: LatentCache | KVCache) -> int:
    return cache.kv_heads if isinstance(cache, KVCache) else 1


def check_queries(q: Tensor, cache: LatentCache | KVCache, whose: str = "the ") -> None:
    if isinstance(cache, KVCache):
        buffer, dtypes = cache.k, checks.HALVES if cache.k.dtype == checks.FP8 else (cache.k.dtype,)
    else:
        buffer, dtypes = cache.buffer, (torch.bfloat16 if cache.buffer.dtype == torch.uint8 else cache.buffer.dtype,)
    checks.tensor(f"q, for {whose}cache,", q, ("rows", "heads", cache.dim), dtypes, buffer.device)
    if q.shape[1] % kv_heads_of(cache):
        raise ValueError(f"q has {q.shape[1]} heads; it takes a multiple of the cache's {kv_heads_of(cache)} KV heads")


def check_options(q: Tensor, scale: float, sinks: Tensor | None, num_splits: int | None) -> None:
    checks.number("scale", scale)
    checks.optional_tensor("sinks", sinks, (q.shape[1],), checks.FLOATS, q.device)
    checks.optional_integer("num_splits", num_splits, 1)


def shape_of(gpu: Gpu, cache: LatentCache | KVCache, heads: int, head_block: int, keys: int) -> Shape:
    tail = 0 if isinstance(cache, KVCache) else _LATENT_TAIL
    main, kv_heads = cache.dim - tail, kv_heads_of(cache)
    value = min(main, cache.value_dim) if tail else cache.value_dim
    main_block, value_block = (max(16, power_of_two_above(size)) for size in (main, value))
    return Shape(
        kv_heads, heads // kv_heads, head_block, keys,
        main, main_block, tail, value, value_block, value < cache.value_dim, gpu.native_fp8,
    )  # fmt: skip


def tensors_of(cache: LatentCache | KVCache) -> tuple[tuple[Any, ...], tuple[Any, ...] | None]:
    """The keys, and the values if they are stored apart."""
    if isinstance(cache, KVCache):
        k, v = cache.k, cache.v
        return (storage(k), *k.stride(), cache.k_scale), (storage(v), *v.stride(), cache.v_scale)
    buffer = cache.buffer
    return (buffer, buffer.stride(0), buffer.stride(1), 0, buffer.stride(-1), 1.0), None
