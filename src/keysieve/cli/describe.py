"""Names for the device, and for the kernels that a layer gets on it."""

import torch

from keysieve import IndexCache, KVCache, LatentCache
from keysieve.attention.hopper import plan as hopper_attention
from keysieve.attention.hopper.launch import entries_of
from keysieve.attention.operands import kv_heads_of
from keysieve.attention.paged.plan import PagedPlan
from keysieve.attention.sparse.plan import AttentionPlan, plan_attention
from keysieve.indexer.blocks.plan import BlockPlan
from keysieve.indexer.scratch import DEFAULT_SCRATCH_BYTES
from keysieve.indexer.tokens.gated import plan_gated
from keysieve.indexer.tokens.hopper import plan as hopper_scores
from keysieve.indexer.tokens.hopper.launch import serves
from keysieve.indexer.tokens.plan import ScorePlan, plan_scores, rows_per_pass
from keysieve.runtime import device as devices
from keysieve.selection.plan import TopkPlan, plan_listed, plan_topk

Scoring = ScorePlan | BlockPlan | hopper_scores.HopperPlan
Attending = AttentionPlan | PagedPlan | hopper_attention.HopperPlan
REFERENCE = dict.fromkeys(("score", "select", "attend"), "PyTorch reference")


def device_name(device: torch.device) -> str:
    gpu = devices.gpu_of(device)
    if gpu is None:
        return "CPU"
    path = "tuned" if gpu.tuned else "portable"
    return f"{torch.cuda.get_device_name(device)} ({gpu.arch}, {gpu.multiprocessors} SMs, {path} path)"


def kernel_names(
    device: torch.device,
    *,
    rows: int,
    requests: int,
    capacity: int,
    index: IndexCache,
    index_heads: int,
    k: int,
    cache: LatentCache | KVCache,
    heads: int,
    window: int = 0,
) -> dict[str, str]:
    """Only the caches' layouts matter, so they may be small and anywhere."""
    gpu = devices.gpu_of(device)
    if gpu is None:
        return REFERENCE
    query_bytes, tuned_scores = index_heads * (index.dim + 4), serves(gpu, index, index_heads)
    gated = plan_gated(gpu, rows, capacity, k, query_bytes, DEFAULT_SCRATCH_BYTES) if tuned_scores else None
    at_once = gated.rows if gated else rows_per_pass(rows, capacity, query_bytes, DEFAULT_SCRATCH_BYTES)
    shape = (at_once, min(rows // requests, at_once), capacity, index_heads)
    scoring = hopper_scores.plan_hopper(gpu, *shape) if tuned_scores else plan_scores(gpu, *shape, index.dim)
    attention: Attending
    if entries := entries_of(gpu, cache):
        attention = hopper_attention.plan_hopper(gpu, entries, rows, heads, kv_heads_of(cache), k + window)
    else:
        packed = isinstance(cache, LatentCache) and cache.buffer.dtype == torch.uint8
        attention = plan_attention(gpu, rows, heads, kv_heads_of(cache), cache.value_dim, packed, (k, window))
    if gated is None:
        return names_of(scoring, plan_topk(gpu, at_once, capacity, k), attention)
    names = names_of(scoring, plan_listed(gpu, at_once, gated.line, k), attention)
    return names | {"select": f"{names['select']}, gated beyond {gated.line:,} keys"}


def names_of(scoring: Scoring, topk: TopkPlan, attention: Attending) -> dict[str, str]:
    tuned = isinstance(attention, hopper_attention.HopperPlan)
    in_cluster = isinstance(attention, hopper_attention.HopperPlan) and attention.parts == 1
    return {
        "score": f"{'CUDA' if isinstance(scoring, hopper_scores.HopperPlan) else 'Triton'}, {scoring.describe()}",
        "select": f"CUDA, {topk.describe()}",
        "attend": f"{'CUDA' if tuned else 'Triton'}, {attention.describe()}",
        "reduce": "none needed" if attention.splits == 1 else "CUDA, within a cluster" if in_cluster else "Triton",
    }
