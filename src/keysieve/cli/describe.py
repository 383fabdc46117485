"""Names for the device, and for the kernels that a layer gets on it."""

import torch

from keysieve.attention.paged.plan import PagedPlan
from keysieve.attention.sparse.plan import AttentionPlan, plan_attention
from keysieve.indexer.blocks.plan import BlockPlan
from keysieve.indexer.scratch import DEFAULT_SCRATCH_BYTES
from keysieve.indexer.tokens.plan import ScorePlan, plan_scores, rows_per_pass
from keysieve.runtime import device as devices
from keysieve.selection.plan import TopkPlan, plan_topk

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
    index_shape: tuple[int, int],
    k: int,
    attention_shape: tuple[int, int, int, bool],
    window: int = 0,
) -> dict[str, str]:
    """`index_shape` is (heads, dim), and `attention_shape` (heads, KV heads, value dim, packed)."""
    gpu = devices.gpu_of(device)
    if gpu is None:
        return REFERENCE
    heads, dim = index_shape
    at_once = rows_per_pass(rows, capacity, heads * (dim + 4), DEFAULT_SCRATCH_BYTES)
    scoring = plan_scores(gpu, at_once, min(rows // requests, at_once), capacity, heads, dim)
    attention = plan_attention(gpu, rows, *attention_shape, (k, window) if window else (k,))
    return names_of(scoring, plan_topk(gpu, at_once, capacity, k), attention)


def names_of(scoring: ScorePlan | BlockPlan, topk: TopkPlan, attention: AttentionPlan | PagedPlan) -> dict[str, str]:
    return {
        "score": f"Triton, {scoring.describe()}",
        "select": f"CUDA, {topk.describe()}",
        "attend": f"Triton, {attention.describe()}",
        "reduce": "Triton" if attention.splits > 1 else "none needed",
    }
