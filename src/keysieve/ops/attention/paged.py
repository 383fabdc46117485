"""The operations behind `block_attention` and `paged_attention`."""

import torch

from keysieve.batch import parameter as batches
from keysieve.batch.host import check_batch
from keysieve.batch.reference import rows_of
from keysieve.caches.kv import kv_cache
from keysieve.caches.latent import LatentCache
from keysieve.caches.write import key_cache
from keysieve.kernels.common.sources import TAILS, dims, sources_of
from keysieve.kernels.portable.attention_bwd import block as block_bwd
from keysieve.kernels.portable.attention_bwd import sparse as sparse_bwd
from keysieve.kernels.portable.attention_fwd import paged_launch as portable_kv
from keysieve.kernels.portable.attention_fwd.latent import launch as portable_latent
from keysieve.kernels.sm90.attention_bwd import latent as latent_bwd
from keysieve.kernels.sm90.attention_bwd.by_key import blocks as sm90_block_bwd
from keysieve.kernels.sm90.attention_bwd.by_key import ranges as sm90_range_bwd
from keysieve.kernels.sm90.attention_fwd import launch as sm90
from keysieve.kernels.sm90.attention_fwd.by_block import launch as by_block
from keysieve.ops.attention import reference as definition
from keysieve.ops.attention.shared import (
    OPTIONS,
    QUERIES,
    ROPE_QUERIES,
    check_both_parts,
    check_options,
    differentiable,
)
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Group, Leaf, Option
from keysieve.runtime.symbols import Sizes


def _check(args: Arguments) -> None:
    q, q_rope, cache, batch, blocks, block_size, tail, window = args[:8]
    check_both_parts(q, q_rope, cache)
    check_batch(batch, q)
    if blocks is not None:
        checks.tensor("blocks", blocks, (q.shape[0], dims(cache)[0], "k"), checks.INTEGERS, q.device)
        checks.integer("blocks' k", blocks.shape[2], 0, limit=checks.MAX_K)
    checks.integer("block_size", block_size, 1, limit=checks.MAX_BLOCK_SIZE)
    if tail is not None and not (isinstance(tail, str) and tail in TAILS):
        got = repr(tail) if isinstance(tail, str) else f"a {type(tail).__name__}"
        raise ValueError(f"tail is {got}; it takes None, {' or '.join(map(repr, TAILS))}")
    checks.optional_integer("window", window, 1)
    check_options(args)


def _by_reference(args: Arguments) -> None:
    q, q_rope, cache, batch, blocks, block_size, tail, window, scale, sinks, *_, out = args
    q = q if q_rope is None else torch.cat([q, q_rope], -1)
    for row, (request, seen) in enumerate(rows_of(batch, len(q), cache.page_size)):
        pages = batch.page_table[request : request + 1].flatten()
        if blocks is None:
            state = definition.attend_window(q[row], cache, pages, seen, window or seen, scale, sinks)
        else:
            state = definition.attend_blocks(q[row], cache, pages, seen, blocks[row], block_size, scale, sinks, tail)
        out.out[row], out.lse[row] = state


def _paged(name: str, cache: Group, portable: Backend, *faster: Backend) -> Operation:
    parameters: dict[str, Leaf | Group] = {
        "q": QUERIES,
        "q_rope": ROPE_QUERIES,
        "cache": cache,
        "batch": batches.BATCH,
        "blocks": Array("rows _ _", optional=True),
        "block_size": Option(int),
        "tail": Option(str, optional=True),
        "window": Option(int, optional=True),
        **OPTIONS,
    }
    backends = [*faster, sm90.BACKEND, portable, reference(_by_reference)]
    return Operation(name, parameters, _check, backends, _check_sizes)


def _check_sizes(call: Call, sizes: Sizes) -> None:
    batches.check_sizes(call.batch, sources_of(call)[0].page_size, sizes)


PAGED_KV = differentiable(
    _paged("paged_attention", kv_cache(), portable_kv.BACKEND, by_block.BACKEND),
    [sm90_block_bwd.BACKEND, sm90_range_bwd.BACKEND, block_bwd.BACKEND, sparse_bwd.BACKEND],
)
PAGED_LATENT = differentiable(
    _paged("paged_attention_latent", key_cache(LatentCache), portable_latent.BACKEND),
    [latent_bwd.BACKEND, sparse_bwd.BACKEND],
)
