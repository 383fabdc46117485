"""What each hook uses of vLLM beyond its target's parameters. A stage steps back at start-up if any of it is gone."""

from keysieve.integrations.engines.hooks import names

_MLA, _LAYERS = "vllm.v1.attention.backends.mla", "vllm.model_executor.layers"
_INDEXER, _M3 = f"{_LAYERS}.sparse_attn_indexer:", "vllm.models.minimax_m3.common"

_STEP = [
    *names("vllm.forward_context:", "get_forward_context"),
    *names("vllm.forward_context:ForwardContext", "additional_kwargs attn_metadata cudagraph_runtime_mode"),
]
_SELECTION = [
    *_STEP,
    *names(f"{_MLA}.indexer:DeepseekV32IndexerMetadata", "decode prefill num_decodes num_decode_tokens block_table"),
    *names(f"{_MLA}.indexer:DeepSeekV32IndexerDecodeMetadata", "seq_lens requires_padding block_table"),
    *names(f"{_MLA}.indexer:DeepseekV32IndexerPrefillMetadata", "chunks shardq_gather_indices"),
    *names(
        f"{_MLA}.indexer:DeepseekV32IndexerPrefillChunkMetadata",
        "cu_seq_lens cu_seqlen_ks cu_seqlen_ke block_table max_seqlen_k token_start token_end",
    ),
]
TOP_K = names(f"{_LAYERS}.indexer_topk:SparseIndexerTopk", "_backend _row_ends")
INDEXER_FUNCTION = [*_SELECTION, *names(_INDEXER, "_resolve_layer_name should_skip_indexer_scoring")]
INDEXER_LAYER = [
    *_SELECTION,
    *names(
        f"{_INDEXER}SparseAttnIndexer",
        "k_cache topk_indices_buffer topk_tokens skip_topk_buffer_clear candidate_blocks candidate_block_size "
        "candidate_write topk_backend use_pcp dcp_world_size use_fp4_cache logits_dtype skip_k_cache_insert",
    ),
]


def latent(impl: str) -> list[str]:
    """For a back end's class."""
    return [
        *_STEP,
        *names(f"{_MLA}.sparse_utils:", "triton_convert_req_index_to_global_index"),
        *names("vllm.v1.attention.ops.shardq:", "get_tp_group"),
        *names(f"{_LAYERS}.attention.mla_attention:MLAAttention", "use_shardq indexer"),
        *names(
            f"{_LAYERS}.attention.sparse_mla_attention:SparseMLACommonMetadata",
            "topk_start block_table block_size req_id_per_token num_decode_tokens num_decodes num_prefills max_seq_len",
        ),
        *names(
            impl,
            "index_group index_group_index topk_indices_buffer kv_cache_dtype dcp_world_size pcp_world_size "
            "kv_lora_rank qk_rope_head_dim scale num_heads head_size",
        ),
        *(names(impl, "fp8_use_mixed_batch") if impl.endswith("FlashMLASparseImpl") else ()),
    ]


def compressed(layer: str) -> list[str]:
    """For the attention class of DeepSeek-V4 or V4.1."""
    model = layer.partition(".nvidia")[0]
    own = "use_pcp kv_mxfp8 _static_forward_context compressed_cache_prefix" if model.endswith("v41") else ""
    lists = "" if own else "c128a_global_decode_topk_indices c128a_decode_topk_lens c128a_prefill_topk_indices"
    return [
        *_STEP,
        *names("vllm.models.deepseek_v4.common.ops:", "compute_global_topk_indices_and_lens"),
        *names(f"{model}.sparse_mla:DeepseekV4FlashMLAMetadata", f"block_table block_size {lists}"),
        *names(
            f"{_MLA}.sparse_swa:DeepseekSparseSWAMetadata",
            "cache_slot_mapping block_size num_decode_tokens num_prefill_tokens decode_swa_indices "
            "prefill_swa_indices token_to_req_indices is_valid_token",
        ),
        *names(
            layer,
            "compress_ratio n_local_heads swa_cache_layer scale attn_sink window_size indexer topk_indices_buffer "
            f"max_model_len kv_cache prefix _forward_prefill {own}",
        ),
    ]


def _block_metadata(prefix: str) -> list[str]:
    return [
        *_STEP,
        *names(f"{prefix}Metadata", "decode prefill num_decodes num_prefills num_decode_tokens num_actual_tokens"),
        *names(f"{prefix}DecodeMetadata", "block_table seq_lens query_start_loc"),
        *names(f"{prefix}PrefillMetadata", "block_table seq_lens cu_seqlens_q max_seq_len max_query_len"),
    ]


BLOCK_INDEXER = [
    *_block_metadata(f"{_M3}.indexer:MiniMaxM3Indexer"),
    *names(
        f"{_M3}.indexer:MiniMaxM3IndexerTritonImpl",
        "score_type topk_indices_buffer index_cache num_index_heads index_head_dim block_size init_blocks "
        "local_blocks topk_blocks",
    ),
]
BLOCK_ATTENTION = [
    *_block_metadata(f"{_M3}.sparse_attention:MiniMaxM3Sparse"),
    *names(
        f"{_M3}.sparse_attention:MiniMaxM3SparseTritonImpl",
        "use_fp8_kv kv_cache_fp8_dtype num_heads head_size scale block_size",
    ),
]


def host_cache(impl: str, own: str) -> list[str]:
    """For a back end's class, and the members of its own."""
    return [
        *names(f"{_MLA}.sparse_utils:", "flat_kv_row_view"),
        *names(impl, f"dcp_world_size kv_lora_rank qk_rope_head_dim {own}"),
    ]
