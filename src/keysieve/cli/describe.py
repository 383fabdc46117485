"""Names for the device, and for the kernels that a layer gets on it."""

import torch

from keysieve.attention.sparse.plan import plan_attention
from keysieve.indexer.scratch import DEFAULT_SCRATCH_BYTES
from keysieve.indexer.tokens.plan import plan_scores, rows_per_pass
from keysieve.runtime import device as devices
from keysieve.selection.plan import plan_topk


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
        return dict.fromkeys(("score", "select", "attend"), "PyTorch reference")
    heads, dim = index_shape
    at_once = rows_per_pass(rows, capacity, heads * (dim + 4), DEFAULT_SCRATCH_BYTES)
    scoring = plan_scores(gpu, at_once, min(rows // requests, at_once), capacity, heads, dim)
    attention = plan_attention(gpu, rows, *attention_shape, (k, window) if window else (k,))
    return {
        "score": f"Triton, {scoring.describe()}",
        "select": f"CUDA, {plan_topk(gpu, at_once, capacity, k).describe()}",
        "attend": f"Triton, {attention.describe()}",
        "reduce": "Triton" if attention.splits > 1 else "none needed",
    }
