"""`indexer_loss`."""

import torch
from torch import Tensor

from keysieve.batch import parameter as batches
from keysieve.batch.host import Batch
from keysieve.batch.packed import check_packed, paged
from keysieve.caches.index import IndexCache
from keysieve.caches.kv import KVCache, kv_cache
from keysieve.caches.latent import LatentCache
from keysieve.caches.write import key_cache
from keysieve.kernels.common.gradients import precision
from keysieve.kernels.common.indexer_loss import MOST_KEPT, Results
from keysieve.kernels.portable.indexer_loss import blocks as by_block
from keysieve.kernels.portable.indexer_loss import lists as by_list
from keysieve.kernels.portable.indexer_loss import ranges as by_tile
from keysieve.kernels.pytorch.indexer_loss import InTorch
from keysieve.kernels.sm90.indexer_loss import lists as sm90_by_list
from keysieve.kernels.sm90.indexer_loss import ranges as sm90
from keysieve.ops.autograd.differentiable import Differentiable
from keysieve.ops.autograd.refusal import refuse_if_written
from keysieve.ops.indexer_loss.checks import check
from keysieve.runtime.backends import in_torch
from keysieve.runtime.explain import explainable
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Group, Leaf, Option


@explainable
def indexer_loss(
    index_q: Tensor,
    weights: Tensor | None,
    index_cache: IndexCache,
    q: Tensor,
    cache: LatentCache | KVCache,
    batch: Batch,
    slots: Tensor | None = None,
    *,
    scale: float,
    lse: Tensor | None = None,
    block_size: int | None = None,
) -> Tensor:
    """The KL divergence of the indexer's softmax from attention's, as fp32 [rows]. A row with no keys gives 0.

    The target is the sum of the heads' attention weights, divided by its own sum. It is a constant, so only `index_q`,
    `weights` and the index keys get gradients.

    Args:
        index_q, weights, index_cache: as for `index_scores`, with any constant factor of the scores in `weights`.
            With `weights=None` the form is MiniMax-M3's: `index_q` has a head for each KV head, a score is
            `index_q . key / sqrt(dim)`, and the result is the mean of one divergence for each KV head.
        q, cache, scale: attention's. The two caches share their slots, so they have one page size.
        batch: which keys each row sees. It has no bearing on `slots`, unless those are blocks.
        slots: [rows, k], as for `sparse_attention`, or in MiniMax-M3's form also [rows, kv_heads, k]. By default,
            every key that a row sees.
        lse: fp32 [rows, heads], attention's own. It saves a pass, and is needed where the softmax spans other keys or
            a sink too. A head then weighs by its mass on these keys.
        block_size: if given, `slots` holds blocks of that size, as for `block_attention`.
    """
    check_packed(batch, q, index_cache)
    batch = paged(batch, q, cache)
    check((index_q, weights, index_cache, q, cache, batch, slots, scale, lse, block_size))
    if isinstance(cache, KVCache):
        operation, cache = _KV, KVCache(cache.k.detach(), cache.v.detach(), cache.k_scale, cache.v_scale)
    else:
        operation, cache = _LATENT, LatentCache(cache.buffer.detach(), cache.format, scale=cache.scale)
    lists = slots[:, None] if slots is not None and slots.dim() == 2 else slots
    lse = None if lse is None else lse.detach()
    loss = operation(index_q, weights, index_cache, q.detach(), cache, batch, lists, scale, lse, block_size)[0]
    student = {"index_q": index_q, "weights": weights, "index_cache": index_cache}
    return refuse_if_written("indexer_loss", student, loss)[0]


def _allocate(args: Arguments) -> Results:
    q, (rows, heads, _) = args.q, args.q.shape
    divergences = args.index_q.shape[1] if args.weights is None else 1
    dtype, listed = precision(q.device), 0 if args.slots is None else args.slots.shape[2] * (args.block_size or 1)
    one, two, three = (q.new_empty(rows, n, dtype=dtype) for n in (heads, divergences, divergences))
    # Blocks have many times the keys of a list, and their kernels multiply dI in bf16 anyway.
    kept = torch.bfloat16 if args.block_size and dtype == torch.float32 else dtype
    d_scores = q.new_empty(rows, divergences, listed if listed <= MOST_KEPT else 0, dtype=kept)
    return Results(q.new_empty(rows, dtype=torch.float32), one, two, three, d_scores)


def _loss(name: str, cache: Group) -> Differentiable:
    """Its caller has checked the arguments, and given `slots` an axis of KV heads."""
    totals = dict.fromkeys(Results._fields[1:4], Array("rows _", written=True))
    totals["d_scores"] = Array("rows _ _", written=True)
    parameters: dict[str, Leaf | Group] = {
        "index_q": Array("rows _ _"),
        "weights": Array("rows _", optional=True),
        "index_cache": key_cache(IndexCache, "index_pages"),
        "q": Array("rows _ _"),
        "cache": cache,
        "batch": batches.BATCH,
        "slots": Array("rows _ _", optional=True),
        "scale": Option(float),
        "lse": Array("rows _", optional=True),
        "block_size": Option(int, optional=True),
        "out": Group(Results, {"loss": Array("rows", written=True), **totals}),
    }
    kernels = sm90, sm90_by_list, by_tile, by_block, by_list
    forward = [*(one.FORWARD for one in kernels), *in_torch(InTorch.run_forward)]
    backward = [*(one.BACKWARD for one in kernels), *in_torch(InTorch.run_backward)]
    operation = Operation(name, parameters, None, forward, operator=False)
    return Differentiable(operation, _allocate, ("index_q", "weights", "index_cache"), backward)


_LATENT, _KV = _loss("indexer_loss_latent", key_cache(LatentCache)), _loss("indexer_loss_kv", kv_cache())
