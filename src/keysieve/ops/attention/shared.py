"""What all kinds of attention share: parameters, checks and the way into autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor

from keysieve import formats
from keysieve.caches.base import ROPE_DIM
from keysieve.caches.kv import KVCache
from keysieve.errors import UnsupportedValue
from keysieve.kernels.common.sources import Cache, dims
from keysieve.kernels.pytorch.attention_bwd import InTorch
from keysieve.ops.merge.states import SINKS, STATE, DifferentiableState, check_state
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, in_torch
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Group, Leaf, Option

AXES = ("rows", "heads", "dim")

QUERIES = Array("rows _ _", vectors=True)
ROPE_QUERIES = Array("rows _ _", optional=True, vectors=True)
OPTIONS: dict[str, Leaf | Group] = {
    "scale": Option(float),
    "sinks": SINKS,
    "num_splits": Option(int, optional=True),
    "batch_invariant": Option(bool),
    "out": STATE,
}


def check_queries(q: Tensor, cache: Cache, whose: str, apart: int = 0) -> None:
    """`apart` of the dims come in another tensor."""
    buffer = cache.k if isinstance(cache, KVCache) else cache.buffer
    quantized_dtypes = checks.HALVES if isinstance(cache, KVCache) else (torch.bfloat16,)
    dtypes = quantized_dtypes if formats.named(cache.format).quantized else (buffer.dtype,)
    name = f"q, for {whose}cache{' and beside q_rope' if apart else ''},"
    checks.tensor(name, q, ("rows", "heads", cache.dim - apart), dtypes, buffer.device)
    if q.shape[1] % (kv_heads := dims(cache)[0]):
        raise ValueError(f"q has {q.shape[1]} heads; it takes a multiple of the cache's {kv_heads} KV heads")


def check_both_parts(q: Tensor, q_rope: Tensor | None, cache: Cache) -> int:
    """Returns the dims that lie apart."""
    if q_rope is not None and isinstance(cache, KVCache):
        raise UnsupportedValue("q_rope is given with a KVCache; it takes None, and whole queries in q")
    apart = 0 if q_rope is None else ROPE_DIM
    check_queries(q, cache, "the ", apart)
    checks.optional_tensor("q_rope", q_rope, (*q.shape[:2], ROPE_DIM), (q.dtype,), q.device)
    return apart


def check_scale(scale: float, cache: Cache) -> None:
    """Kernels take one fp32 factor, which also makes the logits base 2."""
    most = checks.FP32.max / 2
    checks.number("scale", scale, most=most)
    key_scale = cache.k_scale if isinstance(cache, KVCache) else cache.scale
    checks.number("scale × the cache's key scale", scale * key_scale, most=most)


def check_options(args: Arguments) -> None:
    check_scale(args.scale, args.cache)
    checks.optional_integer("num_splits", args.num_splits, 1)
    checks.flag("batch_invariant", args.batch_invariant)
    check_state(args.out, args.sinks, (*args.q.shape[:2], args.cache.value_dim), args.q.device)


def differentiable(operation: Operation, backends: Sequence[Backend]) -> DifferentiableState:
    """The forward pass is the one that serves, so its bits are the same. `backends` are the backward pass' kernels."""
    wrt, backends = ("q", "q_rope", "cache", "extra_cache", "sinks"), [*backends, *in_torch(InTorch.run)]
    return DifferentiableState(operation, lambda args: (*args[0].shape[:2], args[2].value_dim), wrt, backends)
