"""Starting vLLM on Ampere and Ada, where it has no indexer and no attention for DeepSeek-V3.2, GLM-5 or V4.

Our stages then stand alone. What lies around them is the engine's, and is steered here to its code for any GPU.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from keysieve.integrations.engines import software_fp8
from keysieve.integrations.engines.hooks import wrap_once
from keysieve.integrations.engines.plugin import Function, NotServed, Plugin

_MLA, _V4 = "vllm.v1.attention.backends.mla", "vllm.models.deepseek_v4"

Preparation = Callable[[Plugin, Any], None]


def capability() -> str | None:
    """Such as "sm_80", if the engine takes its GPU for an Ampere or an Ada."""
    from vllm.platforms import current_platform

    found = current_platform.get_device_capability() if current_platform.is_cuda() else None
    return f"sm_{found.major}{found.minor}" if found is not None and found.major == 8 else None


def declare(backend: Any, impl: Any) -> None:
    """Short prompts are ours too, so that one kernel serves every step."""
    backend.supports_compute_capability = classmethod(lambda _, capability: True)
    impl.supports_dense_mha_prefill = False


def _answer(module: str, function: str, answer: Function) -> None:
    wrap_once(f"{module}:{function}", lambda _: answer)


def _stand_alone(plugin: Plugin, config: Any) -> None:
    plugin.stand_alone(("indexer", "attention"), f"vLLM on {capability()}")
    parallel = config.parallel_config
    unserved = {
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "HiSparse": getattr(config.attention_config, "hisparse_config", None) is not None,
        f"a model in {config.model_config.dtype}": config.model_config.dtype != torch.bfloat16,
    }
    if asked := [what for what, is_asked in unserved.items() if is_asked]:
        raise NotServed(f"neither vLLM nor keysieve serves {asked[0]} for this model on {capability()}")
    # Nothing is then planned for DeepGEMM, and drafts come as a request a row, which is never ragged.
    _answer(f"{_MLA}.indexer", "has_deep_gemm", lambda: False)
    _answer(f"{_MLA}.indexer", "_supports_native_decode", lambda next_n: next_n == 1)
    _answer("vllm.model_executor.layers.sparse_attn_indexer", "has_deep_gemm", lambda: True)


def for_blocks(plugin: Plugin, config: Any) -> None:
    """MiniMax-M3 has Triton kernels for any GPU, with which ours are compared as on Hopper."""
    software_fp8.install()


def for_latents(plugin: Plugin, config: Any) -> None:
    software_fp8.install()
    _stand_alone(plugin, config)
    _answer(f"{_MLA}.flashattn_mla_sparse", "flash_attn_supports_mla", lambda: True)


def for_compressed(plugin: Plugin, config: Any) -> None:
    """The engine's CuTe DSL kernels need FP8 hardware, and it has each in Triton too."""
    software_fp8.install()
    _stand_alone(plugin, config)
    config.kernel_config.enable_jit_warmup = config.kernel_config.enable_cutedsl_warmup = False
    _answer(f"{_V4}.common.ops.fused_indexer_q", "has_cutedsl", lambda: False)
    in_triton = importlib.import_module(f"{_V4}.compressor").compress_norm_rope_store_triton

    def compress(store_full_kv: bool, store_full_fp8: bool, **arguments: Any) -> None:
        if store_full_kv:
            raise NotServed(f"on {capability()}, DeepSeek-V4 takes its FP8 cache of 584 bytes: --kv-cache-dtype fp8")
        in_triton(**arguments)

    _answer(f"{_V4}.nvidia.ops.sparse_attn_compress_cutedsl", "_SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL", compress)
    wrap_once(f"{_V4}.common.grouped_wo_a:DeepseekV4GroupedWoA.__init__", _keeping_in_bf16)


def _keeping_in_bf16(init: Function) -> Function:
    """The engine multiplies by an FP8 `wo_a` only in DeepGEMM, and by a bf16 one anywhere."""

    def call(layer: Any, *arguments: Any, **keywords: Any) -> None:
        init(layer, *arguments, **keywords)
        weight = getattr(layer, "weight", None)
        if weight is not None and weight.dtype == torch.bfloat16:
            return
        if weight is None or weight.dtype != torch.float8_e4m3fn or not hasattr(layer, "weight_scale_inv"):
            method = type(layer.quant_method).__name__
            raise NotServed(f"on {capability()}, DeepSeek-V4's wo_a must be bf16 or FP8 in blocks, and it has {method}")
        layer.quant_method.process_weights_after_loading = dequantize

    return call


def dequantize(layer: Any) -> None:
    (rows, columns), scales = layer.weight_block_size, layer.weight_scale_inv.float()
    blocks = layer.weight.float().unflatten(0, (-1, rows)).unflatten(2, (-1, columns))
    layer.weight.data = (blocks * scales[:, None, :, None]).reshape(layer.weight.shape).bfloat16()


def prepare(plugin: Plugin, config: Any, preparation: Preparation) -> None:
    try:
        preparation(plugin, config)
    except (ImportError, AttributeError) as cause:
        raise NotServed(
            f"keysieve cannot start this vLLM on {capability()}, as something has moved: {cause}"
        ) from cause
