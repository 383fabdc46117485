"""`block_attention` and `paged_attention`: checks, allocation and the choice between the kernel and the reference."""

from torch import Tensor

from keysieve import checks, reference
from keysieve.attention.hopper.launch import entries_of, launch_hopper
from keysieve.attention.hopper.plan import plan_hopper
from keysieve.attention.merge import prepare_state
from keysieve.attention.operands import check_options, check_queries
from keysieve.attention.paged.launch import launch_paged
from keysieve.attention.paged.plan import Reach, plan_paged
from keysieve.batch import Batch, batch_tensors, check_batch, flatten, rows_per_request
from keysieve.caches.kv import KVCache
from keysieve.results import AttentionState
from keysieve.runtime import device as devices
from keysieve.runtime.ops import operator


def block_attention(
    q: Tensor,
    cache: KVCache,
    batch: Batch,
    blocks: Tensor,
    *,
    scale: float,
    block_size: int = 128,
    sinks: Tensor | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: AttentionState | None = None,
) -> AttentionState:
    """Attends each row to the keys that it sees within its selected blocks.

    Args:
        blocks: [rows, kv_heads, k], in any order. -1 and any block that the row does not see are ignored;
            a repeat counts twice.
        block_size: the keys in a block. It need not match the page size.

    The other arguments are those of `paged_attention`.
    """
    out = _prepare(q, cache, batch, scale, sinks, num_splits, out)
    checks.tensor("blocks", blocks, (q.shape[0], cache.kv_heads, "k"), checks.INTEGERS, q.device)
    checks.integer("blocks' k", blocks.shape[2], 0, checks.MAX_K)
    checks.integer("block_size", block_size, 1, checks.MAX_BLOCK_SIZE)
    _paged_attention(
        q, cache.k, cache.v, cache.k_scale, cache.v_scale, *flatten(batch), blocks, block_size, checks.MAX_KEYS,
        float(scale), sinks, num_splits, batch_invariant, out.out, out.lse,
    )  # fmt: skip
    return out


def paged_attention(
    q: Tensor,
    cache: KVCache,
    batch: Batch,
    *,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: AttentionState | None = None,
) -> AttentionState:
    """Attends each row to the keys that it sees. A row with no keys gives zeros, and -inf or its sink as `lse`.

    Args:
        q: [rows, heads, dim], in the cache's dtype; bf16 or fp16 for e4m3 keys. Consecutive heads share a KV head.
        cache: the keys and values.
        batch: which of them each row sees.
        scale: multiplies `q . key`.
        window: attend to only this many of the latest keys, the row's own included.
        sinks: [heads], an unscaled logit that joins the softmax's denominator.
        num_splits: the most thread blocks to share a row's keys among. By default, enough to fill the GPU.
        batch_invariant: give a row the same bits whatever the other rows are.
        out: buffers to write; `out.out` may be fp32, bf16 or fp16. By default the output has the dtype of `q`.
    """
    out = _prepare(q, cache, batch, scale, sinks, num_splits, out)
    checks.optional_integer("window", window, 1)
    _paged_attention(
        q, cache.k, cache.v, cache.k_scale, cache.v_scale, *flatten(batch),
        None, None, checks.MAX_KEYS if window is None else min(window, checks.MAX_KEYS),
        float(scale), sinks, num_splits, batch_invariant, out.out, out.lse,
    )  # fmt: skip
    return out


def _prepare(
    q: Tensor,
    cache: KVCache,
    batch: Batch,
    scale: float,
    sinks: Tensor | None,
    num_splits: int | None,
    out: AttentionState | None,
) -> AttentionState:
    checks.instance("cache", cache, KVCache)
    check_queries(q, cache)
    check_batch(batch, q, cache.page_size)
    check_options(q, scale, sinks, num_splits)
    return prepare_state(out, (q.shape[0], q.shape[1], cache.value_dim), q.dtype, q.device)


@operator(writes=("out", "lse"))
def _paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, key_scale: float, value_scale: float,
    table: Tensor, lengths: Tensor, starts: Tensor | None,
    max_queries: int | None, compression: int, visible: Tensor | None,
    blocks: Tensor | None, block_size: int | None, window: int,
    scale: float, sinks: Tensor | None, num_splits: int | None, batch_invariant: bool, out: Tensor, lse: Tensor,
) -> None:  # fmt: skip
    cache = KVCache(keys, values, key_scale, value_scale)
    batch = Batch(table, lengths, starts, max_queries=max_queries, compression=compression, visible=visible)
    inputs = {"q": q, "cache.k": keys, "cache.v": values, "blocks": blocks, "sinks": sinks, **batch_tensors(batch)}
    checks.separate({"out.out": out, "out.lse": lse}, inputs)
    if not out.numel():
        return
    rows, heads, _ = q.shape
    gpu = devices.gpu_of(q.device)
    if gpu is None:
        for row, (request, seen) in enumerate(reference.rows_of(batch, rows, cache.page_size)):
            pages = table[request : request + 1].flatten()
            if blocks is None or block_size is None:
                state = reference.attend_window(q[row], cache, pages, seen, window, scale, sinks)
            else:
                state = reference.attend_blocks(q[row], cache, pages, seen, blocks[row], block_size, scale, sinks)
            out[row], lse[row] = state
        return
    reach = Reach(block_size, 0 if blocks is None else blocks.shape[2], window)
    each, capacity = rows_per_request(batch, rows), batch.capacity(cache.page_size)
    # Hopper's kernel takes one row at a time. The Triton kernel reads a key once for several.
    if not reach.shares_keys(each, batch_invariant) and (entries := entries_of(gpu, cache)):
        most = reach.most_keys(capacity, batch_invariant)
        tuned = plan_hopper(
            gpu, entries, rows, heads, cache.kv_heads, most, num_splits, batch_invariant, blocks is None
        )
        launch_hopper(tuned, q, [(cache, blocks)], scale, sinks, AttentionState(out, lse), batch, block_size, window)
        return
    plan = plan_paged(
        gpu, rows, each, heads, cache.kv_heads, (cache.dim, cache.value_dim),
        capacity, cache.page_size, reach, num_splits, batch_invariant,
    )  # fmt: skip
    for offset in range(0, rows, plan.rows_per_pass):
        part = slice(offset, offset + plan.rows_per_pass)
        state = AttentionState(out[part], lse[part])
        launch_paged(gpu, plan, q, cache, batch, reach, blocks, scale, sinks, offset, state)
