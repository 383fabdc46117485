"""Where keysieve enters vLLM 0.35 and 0.36. Only a worker imports the engine's kernels, and only those of its model."""

import functools
from typing import Any

from keysieve import leave_sms_free
from keysieve.integrations.engines.hooks import Hook, after, install
from keysieve.integrations.engines.plugin import Function, Plugin
from keysieve.integrations.engines.vllm import blocks, compressed, latent, needs, pools, queries, registry, tokens

_LAYERS, _BACKENDS = "vllm.model_executor.layers", "vllm.v1.attention.backends.mla"
_TOPK, _INDEXER = f"{_LAYERS}.indexer_topk:SparseIndexerTopk", f"{_LAYERS}.sparse_attn_indexer"
_M3 = "vllm.models.minimax_m3.common"
_QSA = "vllm.models.qwen4_exp.nvidia.ops.qsa_indexer"
_EAGER_BREAK = "vllm.compilation.breakable_cudagraph:eager_break_during_capture"
_SM_CONTROL = "vllm.v1.worker.ubatch_utils:SMControlContextManager"


def _backend(name: str, impl: str) -> Hook:
    register = functools.partial(registry.as_backend, name)
    more: dict[str, Any] = {"around_theirs": latent.converting_anew, "needs": needs.latent(f"{_BACKENDS}.{impl}")}
    return Hook("attention", f"{_BACKENDS}.{impl}.forward_mqa", latent.forward_mqa, register=register, **more)


def _compressed(model: str, ours: Function) -> Hook:
    layer = f"vllm.models.{model}.nvidia.flashmla:DeepseekV4FlashMLAAttention"
    return Hook("attention", f"{layer}.forward_mqa", ours, needs=needs.compressed(layer))


_TOP_K = [
    Hook("topk", f"{_TOPK}.forward", tokens.topk_decode, needs=needs.TOP_K),
    Hook("topk", f"{_TOPK}.forward_prefill", tokens.topk_prefill, needs=needs.TOP_K),
]
_V32 = [
    Hook(
        "indexer",
        f"{_INDEXER}:sparse_attn_indexer",
        tokens.sparse_attn_indexer,
        decorator=_EAGER_BREAK,
        needs=needs.INDEXER_FUNCTION,
    ),
    _backend("FLASH_ATTN_MLA_SPARSE", "flashattn_mla_sparse:FlashAttnMLASparseImpl"),
    _backend("FLASHMLA_SPARSE", "flashmla_sparse:FlashMLASparseImpl"),
]
_GLM_FLASH = [_backend("FLASHINFER_MLA_SPARSE_SM90", "flashinfer_mla_sparse_sm90:FlashInferMLASparseSM90Impl")]
_QUERIES = [Hook("queries", "vllm.models.deepseek_v32.common.kernels:fused_q", queries.fused_q)]
_INDEXER_LAYER = Hook(
    "indexer",
    f"{_INDEXER}:SparseAttnIndexer.forward_cuda",
    tokens.forward_cuda,
    register=registry.as_custom_op,
    needs=needs.INDEXER_LAYER,
)
_V4 = [_compressed("deepseek_v4", compressed.forward_mqa)]
_V41 = [
    _compressed("deepseek_v41", compressed.forward_mqa_v41),
    Hook(
        "indexer",
        "vllm.models.deepseek_v41.nvidia.specialized_decode.hopper.indexer:HopperSparseAttnIndexer.forward_cuda",
        tokens.forward_on_hopper,
    ),
    Hook(
        "indexer",
        "vllm.models.deepseek_v41.nvidia.ops.candidate_indexer:CandidateIndexer.forward_cuda",
        tokens.forward_cuda,
        decorator=_EAGER_BREAK,
    ),
]
_QWEN = [
    Hook("indexer", f"{_QSA}:qsa_select_paged_decode", pools.select_decode),
    Hook("indexer", f"{_QSA}:qsa_select_paged_prefill", pools.select_prefill),
]
_MINIMAX = [
    Hook("indexer", f"{_M3}.indexer:MiniMaxM3IndexerTritonImpl.forward", blocks.select, needs=needs.BLOCK_INDEXER),
    Hook("indexer", f"{_M3}.indexer:MiniMaxM3IndexerTritonImpl.reserve_workspace", blocks.reserve_workspace),
    Hook(
        "attention",
        f"{_M3}.sparse_attention:MiniMaxM3SparseTritonImpl.forward",
        blocks.attend,
        needs=needs.BLOCK_ATTENTION,
    ),
]
HOOKS = [*_TOP_K, *_V32, *_QUERIES, _INDEXER_LAYER, *_V4, *_V41, *_GLM_FLASH, *_QWEN, *_MINIMAX]


def hooks_for(config: Any) -> list[Hook]:
    """For a model's text configuration."""
    if config.model_type.startswith("minimax_m3"):
        return _MINIMAX
    if config.model_type.startswith("qwen4_exp"):
        return _QWEN
    if config.model_type.startswith("glm5_next"):  # its indexer writes the pools between its other steps
        return _TOP_K + _GLM_FLASH
    if config.model_type.startswith("deepseek_v4"):
        return [*_TOP_K, _INDEXER_LAYER, *(_V41 if config.model_type.startswith("deepseek_v41") else _V4)]
    return _TOP_K + _V32 + _QUERIES if hasattr(config, "index_topk") else []


def start(setting: str) -> None:
    plugin = Plugin("vllm", setting)

    def enter(wrapper: Any) -> None:
        from vllm.config import set_current_vllm_config

        with set_current_vllm_config(wrapper.vllm_config):
            install(plugin, hooks_for(wrapper.vllm_config.model_config.hf_text_config))
        worker = type(wrapper.worker)
        warm_up = f"{worker.__module__}:{worker.__name__}.compile_or_warm_up_model"
        after(plugin, warm_up, lambda _: plugin.finish_start_up())
        after(plugin, f"{_SM_CONTROL}.__enter__", lambda control: leave_sms_free(control.comm_sms), "the free SMs")
        after(plugin, f"{_SM_CONTROL}.__exit__", lambda _: leave_sms_free(0), "the free SMs")

    after(plugin, "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", enter)
