"""The operations behind `sparse_attention`."""

import math

import torch

from keysieve.caches.kv import kv_cache
from keysieve.caches.latent import LatentCache
from keysieve.caches.write import key_cache
from keysieve.kernels.common.sources import FlashMla, dims
from keysieve.kernels.portable.attention_bwd import sparse as sparse_bwd
from keysieve.kernels.portable.attention_fwd import sparse_launch as portable_kv
from keysieve.kernels.portable.attention_fwd.latent import launch as portable_latent
from keysieve.kernels.sm90.attention_bwd import latent as latent_bwd
from keysieve.kernels.sm90.attention_fwd import launch as sm90
from keysieve.kernels.sm90.attention_fwd.dequant import launch as dequant
from keysieve.kernels.sm90.attention_fwd.query_groups import launch as query_groups
from keysieve.ops.attention import reference as definition
from keysieve.ops.attention.shared import (
    OPTIONS,
    QUERIES,
    ROPE_QUERIES,
    check_both_parts,
    check_options,
    check_queries,
    check_scale,
    differentiable,
)
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Group, Leaf


def _check(args: Arguments) -> None:
    q, q_rope, cache, slots, extra_cache, extra_slots, scale = args[:7]
    apart = check_both_parts(q, q_rope, cache)
    checks.tensor("slots", slots, (q.shape[0], "k"), checks.INTEGERS, q.device)
    if extra_cache is not None:
        if (got := dims(extra_cache)) != dims(cache):
            raise ValueError(
                f"extra's cache has (KV heads, key dim, value dim) {got}; it takes the cache's {dims(cache)}"
            )
        check_queries(q, extra_cache, "extra's ", apart)
        check_scale(scale, extra_cache)
        checks.tensor("extra's slots", extra_slots, (q.shape[0], "k"), checks.INTEGERS, q.device)
    for name, lengths in zip(("lengths", "extra_lengths"), getattr(args, "flash_mla", ()), strict=False):
        checks.optional_tensor(name, lengths, q.shape[:1], checks.INTEGERS, q.device)
    check_options(args)


def _by_reference(args: Arguments) -> None:
    (q, q_rope, cache, slots, extra_cache, extra_slots, scale, sinks), out = args[:8], args.out
    flash_mla = getattr(args, "flash_mla", None)
    q = q if q_rope is None else torch.cat([q, q_rope], -1)
    lengths, extra_lengths, max_logits = flash_mla or FlashMla()
    lists = [(cache, slots, lengths)] + ([] if extra_cache is None else [(extra_cache, extra_slots, extra_lengths)])
    for row in range(len(q)):
        sources = [(one, at[row, : None if n is None else max(int(n[row]), 0)]) for one, at, n in lists]
        out.out[row], out.lse[row] = definition.attend(q[row], sources, scale, sinks)
        if flash_mla is not None:
            logits = definition.logits_and_values(q[row], sources, scale)[0]
            out.lse[row] = logits.logsumexp(1).nan_to_num(math.nan, math.inf, math.inf)
            if max_logits is not None:
                max_logits[row] = torch.nn.functional.pad(logits, (0, 1), value=-math.inf).amax(1)


def _sparse(name: str, cache: Group, extra_cache: Group, portable: Backend, **more: Group) -> Operation:
    sources: dict[str, Leaf | Group] = {
        "q_rope": ROPE_QUERIES,
        "cache": cache,
        "slots": Array("rows _", vectors=True),
        "extra_cache": extra_cache,
        "extra_slots": Array("rows _", optional=True, vectors=True),
    }
    backends = [query_groups.BACKEND, dequant.BACKEND, sm90.BACKEND, portable, reference(_by_reference)]
    return Operation(name, {"q": QUERIES, **sources, **OPTIONS, **more}, _check, backends)


_LATENTS = key_cache(LatentCache), key_cache(LatentCache, "extra_pages", optional=True), portable_latent.BACKEND
_LENGTHS, _MAX_LOGITS = Array("rows", optional=True), Array("rows _", optional=True, written=True)

SPARSE_LATENT = differentiable(_sparse("sparse_attention_latent", *_LATENTS), [latent_bwd.BACKEND, sparse_bwd.BACKEND])
SPARSE_KV = differentiable(
    _sparse("sparse_attention_kv", kv_cache(), kv_cache("extra_pages", optional=True), portable_kv.BACKEND),
    [sparse_bwd.BACKEND],
)
FLASH_MLA = _sparse(
    "sparse_attention_flash_mla",
    *_LATENTS,
    flash_mla=Group(FlashMla, {"lengths": _LENGTHS, "extra_lengths": _LENGTHS, "max_logits": _MAX_LOGITS}),
)
