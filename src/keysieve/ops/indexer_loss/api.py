"""`indexer_loss`."""

from torch import Tensor

from keysieve.batch.host import Batch
from keysieve.batch.packed import check_packed, paged
from keysieve.caches.index import IndexCache
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.ops.gradients.refusal import refuse_if_written
from keysieve.ops.indexer_loss.autograd import LossGradients
from keysieve.ops.indexer_loss.checks import check
from keysieve.ops.indexer_loss.resolve import LOSS_KV, LOSS_LATENT
from keysieve.runtime.observe import explainable

_KV, _LATENT = LossGradients(LOSS_KV), LossGradients(LOSS_LATENT)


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
    check(index_q, weights, index_cache, q, cache, batch, slots, scale, lse, block_size)
    if isinstance(cache, KVCache):
        operation, cache = _KV, KVCache(cache.k.detach(), cache.v.detach(), cache.k_scale, cache.v_scale)
    else:
        operation, cache = _LATENT, LatentCache(cache.buffer.detach(), cache.format, scale=cache.scale)
    lists = slots[:, None] if slots is not None and slots.dim() == 2 else slots
    lse = None if lse is None else lse.detach()
    loss = operation(index_q, weights, index_cache, q.detach(), cache, batch, lists, scale, lse, block_size)[0]
    student = {"index_q": index_q, "weights": weights, "index_cache": index_cache}
    return refuse_if_written("indexer_loss", student, loss)[0]
