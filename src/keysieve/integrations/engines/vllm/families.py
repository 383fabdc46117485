"""The hook points of each family of models. A worker imports only the engine's kernels for its own."""

import functools
from typing import Any, NamedTuple

from keysieve.integrations.engines.hooks import Hook
from keysieve.integrations.engines.plugin import Function
from keysieve.integrations.engines.vllm import (
    ampere,
    blocks,
    compressed,
    host_cache,
    latent,
    needs,
    pools,
    queries,
    registry,
    tokens,
)

_LAYERS, _BACKENDS = "vllm.model_executor.layers", "vllm.v1.attention.backends.mla"
_TOPK, _INDEXER = f"{_LAYERS}.indexer_topk:SparseIndexerTopk", f"{_LAYERS}.sparse_attn_indexer"
_M3 = "vllm.models.minimax_m3.common"
_QSA = "vllm.models.qwen4_exp.nvidia.ops.qsa_indexer"
_EAGER_BREAK = "vllm.compilation.breakable_cudagraph:eager_break_during_capture"


def _backend(name: str, impl: str) -> Hook:
    return Hook(
        "attention",
        f"{_BACKENDS}.{impl}.forward_mqa",
        latent.forward_mqa,
        register=functools.partial(registry.as_backend, name),
        around_theirs=latent.converting_anew,
        needs=needs.latent(f"{_BACKENDS}.{impl}"),
    )


def _kernel(impl: str, method: str, ours: Function, members: str) -> Hook:
    return Hook(
        "attention", f"{_BACKENDS}.{impl}.{method}", ours, needs=needs.host_cache(f"{_BACKENDS}.{impl}", members)
    )


def _token_indexer(target: str, ours: Function, **more: Any) -> Hook:
    return Hook("indexer", target, ours, around_theirs=tokens.forgetting_our_slots, **more)


def _compressed(model: str, ours: Function) -> Hook:
    layer = f"vllm.models.{model}.nvidia.flashmla:DeepseekV4FlashMLAAttention"
    return Hook("attention", f"{layer}.forward_mqa", ours, needs=needs.compressed(layer))


_TOP_K = [
    Hook("topk", f"{_TOPK}.forward", tokens.topk_decode, needs=needs.TOP_K),
    Hook("topk", f"{_TOPK}.forward_prefill", tokens.topk_prefill, needs=needs.TOP_K),
]
_FLASH_ATTENTION, _FLASH_MLA = "flashattn_mla_sparse:FlashAttnMLASparseImpl", "flashmla_sparse:FlashMLASparseImpl"
_INDEXER_FUNCTION = _token_indexer(
    f"{_INDEXER}:sparse_attn_indexer", tokens.sparse_attn_indexer, decorator=_EAGER_BREAK, needs=needs.INDEXER_FUNCTION
)
_V32 = [_backend("FLASH_ATTN_MLA_SPARSE", _FLASH_ATTENTION), _backend("FLASHMLA_SPARSE", _FLASH_MLA)]
_V32_FROM_THE_HOST = [
    _kernel(_FLASH_ATTENTION, "_forward_mqa_kernel", host_cache.in_place_of_flash_attention, "scale"),
    _kernel(_FLASH_MLA, "_fp8_flash_mla_kernel", host_cache.in_place_of_flash_mla, "kv_cache_dtype softmax_scale"),
]
_GLM_FLASH = [_backend("FLASHINFER_MLA_SPARSE_SM90", "flashinfer_mla_sparse_sm90:FlashInferMLASparseSM90Impl")]
_QUERIES = [
    Hook("queries", "vllm.models.deepseek_v32.common.kernels:fused_q", queries.fused_q, outputs=queries.outputs)
]
_INDEXER_LAYER = _token_indexer(
    f"{_INDEXER}:SparseAttnIndexer.forward_cuda",
    tokens.forward_cuda,
    register=registry.as_custom_op,
    needs=needs.INDEXER_LAYER,
)
_V4 = [_compressed("deepseek_v4", compressed.forward_mqa)]
_V41 = [
    _compressed("deepseek_v41", compressed.forward_mqa_v41),
    _token_indexer(
        "vllm.models.deepseek_v41.nvidia.specialized_decode.hopper.indexer:HopperSparseAttnIndexer.forward_cuda",
        tokens.forward_on_hopper,
    ),
    _token_indexer(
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
HOOKS = [*_TOP_K, _INDEXER_FUNCTION, *_V32, *_V32_FROM_THE_HOST, *_QUERIES]
HOOKS += [_INDEXER_LAYER, *_V4, *_V41, *_GLM_FLASH, *_QWEN, *_MINIMAX]


class Family(NamedTuple):
    """`on_ampere` is given if it is served on Ampere and Ada too."""

    hooks: list[Hook]
    on_ampere: ampere.Preparation | None = None
    can_be_invariant: bool = False


def family_of(config: Any, cache_on_the_host: bool = False) -> Family:
    """For a model's text configuration. Any other with `index_topk` is taken for V3.2, and the check decides."""
    if config.model_type.startswith("minimax_m3"):
        return Family(_MINIMAX, ampere.for_blocks)
    if config.model_type.startswith("qwen4_exp"):
        return Family(_QWEN)
    if config.model_type.startswith("glm5_next"):  # its indexer writes the pools between its other steps
        return Family(_TOP_K + _GLM_FLASH)
    if config.model_type.startswith("deepseek_v41"):  # for which the engine has Ampere kernels of its own
        return Family([*_TOP_K, _INDEXER_LAYER, *_V41])
    if config.model_type.startswith("deepseek_v4"):
        return Family([*_TOP_K, _INDEXER_LAYER, *_V4], ampere.for_compressed)
    if not hasattr(config, "index_topk"):
        return Family([])
    attention = _V32_FROM_THE_HOST if cache_on_the_host else _V32
    return Family(
        [*_TOP_K, _INDEXER_FUNCTION, *attention, *_QUERIES], ampere.for_latents, can_be_invariant=not cache_on_the_host
    )
