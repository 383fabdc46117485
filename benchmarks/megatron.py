"""python -m benchmarks.megatron [BACKEND...]: a step of one of Megatron-Core's sparse attention layers."""

import gc
import json
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed as dist
import typer

from benchmarks.timing import chosen, require_gpu, write_rows
from benchmarks.training import median_microseconds
from keysieve.testing.outcome import relative_error

BACKENDS, TOKENS = ("keysieve", "none", "tilelang", "cudnn"), (4096, 16384)
# DeepSeek-V3.2's widths, with half its heads.
SIZES = {"hidden_size": 7168, "num_attention_heads": 64, "q_lora_rank": 1536, "qk_head_dim": 128, "v_head_dim": 128}
SIZES |= {"dsa_indexer_n_heads": 64, "dsa_indexer_topk": 2048}


def layer_on(backend: str) -> torch.nn.Module:
    from megatron.core import tensor_parallel
    from megatron.core.transformer.spec_utils import build_module

    from examples.megatron_training import attention_spec, config_of

    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = config_of(**SIZES, dsa_kernel_backend=backend)
    return build_module(attention_spec(config), config=config, layer_number=1).to("cuda", torch.bfloat16)


def step(layer: torch.nn.Module, hidden: torch.Tensor) -> torch.Tensor:
    """Forward and backward, with the sparse loss."""
    layer.zero_grad()
    out = layer(hidden.detach().requires_grad_(), None)[0]
    out.backward(hidden)
    return out.detach()


def measure(backend: str, tokens: int) -> dict[str, float] | None:
    """None if it does not fit. The memory is the peak, with the weights. Each result is compared with ours."""
    hidden = torch.randn(tokens, 1, SIZES["hidden_size"], dtype=torch.bfloat16, device="cuda")
    wanted, layer = step(layer_on("keysieve"), hidden).cpu(), layer_on(backend)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    try:
        error = relative_error(step(layer, hidden).cpu(), wanted)
        ms = median_microseconds([lambda: step(layer, hidden)]) / 1000
    except torch.OutOfMemoryError:
        return None
    return {"ms": round(ms, 1), "gib": round(torch.cuda.max_memory_allocated() / 2**30, 2), "difference": error}


def main(
    backends: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(BACKENDS)}.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the rows here.")] = None,
) -> None:
    """Print each back end's time and memory."""
    from megatron.core import parallel_state

    backends, rows = chosen("back end", backends, BACKENDS), []
    require_gpu()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    for tokens in TOKENS:
        rows.append({"suite": "megatron", "shape": str(tokens)})
        for backend in backends:
            rows[-1][backend] = measure(backend, tokens)
            print(tokens, backend, json.dumps(rows[-1][backend]), flush=True)
            if json_file is not None:
                write_rows(json_file, rows)


if __name__ == "__main__":
    typer.run(main)
