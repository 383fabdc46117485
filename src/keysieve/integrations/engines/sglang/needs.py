"""What each hook uses of SGLang beyond its target's parameters. A stage steps back at start-up if any of it is gone."""

from keysieve.integrations.engines.hooks import names

_LAYERS, _ENVIRONMENT = "sglang.srt.layers.attention", "sglang.srt.environ:envs"
_V4, _V4_POOL = (
    f"{_LAYERS}.deepseek_v4_backend:",
    "sglang.srt.mem_cache.deepseek_v4_memory_pool:DeepSeekV4TokenToKVPool",
)

TOKEN_INDEXER = [
    *names(_ENVIRONMENT, "SGLANG_DSA_FUSE_TOPK SGLANG_DSA_INDEXER_BF16_LOGITS"),
    *names(f"{_LAYERS}.dsa.dsa_indexer:", "get_token_to_kv_pool"),
    *names(f"{_LAYERS}.dsa.dsa_indexer:_IndexerTpSplit", "row_lo row_hi gather group rows_per_rank"),
    *names(
        f"{_LAYERS}.dsa.dsa_indexer:Indexer",
        "index_topk fp4_index_k _INDEX_K_DTYPE linear_gate sampled_prefill_topk num_init_tokens num_local_tokens "
        "_indexer_tp_split _get_index_k_read_buffer",
    ),
    *names(
        f"{_LAYERS}.dsa.dsa_indexer_metadata:DSAIndexerMetadata",
        "attn_metadata topk_backend force_unfused_topk dcp_size topk_transform_method get_logical_page_table "
        "get_token_to_batch_idx get_indexer_seq_len_cpu get_seqlens_expanded",
    ),
    *names(
        f"{_LAYERS}.dsa_backend:DSAMetadata",
        "prefill_cp_sharded page_size real_page_table shard_q_bounds topk_indices_offset",
    ),
    *names("sglang.srt.mem_cache.memory_pool:DSATokenToKVPool", "index_page_size"),
]
LATENT = [
    *names(
        f"{_LAYERS}.dsa_backend:DeepseekSparseAttnBackend",
        "num_splits dsa_index_kpool flashmla_kv_format dsa_kv_cache_store_fp8 physical_page_size kv_cache_dim",
    ),
    *names(f"{_LAYERS}.dsa_backend:DSAMetadata", "dsa_cache_seqlens_int32"),
]
COMPRESSED_INDEXER = [
    *names(_ENVIRONMENT, "SGLANG_OPT_USE_TILELANG_INDEXER SGLANG_FP8_PAGED_MQA_LOGITS_TORCH"),
    *names("sglang.srt.runtime_context:", "get_parallel"),
    *names(
        "sglang.srt.model_executor.forward_batch_info:ForwardBatch",
        "forward_mode _original_forward_mode tbo_parent_token_range extend_start_loc",
    ),
    *names(f"{_LAYERS}.dsv4.indexer:", "get_global_indexer_capturer"),
    *names(f"{_LAYERS}.dsv4.indexer:C4Indexer", "use_fp4_indexer layer_id"),
    *names(
        f"{_LAYERS}.dsv4.metadata:PagedIndexerMetadata",
        "page_table compressed_seq_lens compressed_page_size use_prefill_cuda_graph",
    ),
    *names(
        f"{_V4}DeepseekV4AttnBackend",
        "dsa_topk_backend forward_metadata hisparse_coordinator token_to_kv_pool _forward_prepare_multi_stream "
        "_forward_prepare_normal",
    ),
    *names(f"{_V4}DSV4Metadata", "indexer_metadata core_metadata"),
    *names(f"{_V4}DSV4AttnMetadata", "c4_sparse_page_indices c4_sparse_raw_indices positions"),
    *names(_V4_POOL, "get_index_k_with_scale_buffer"),
]
COMPRESSED_ATTENTION = [
    *names(
        f"{_V4}DeepseekV4AttnBackend",
        "trtllm_attn _swa_interleaved token_to_kv_pool forward_metadata _use_sparse_prefill store_cache softmax_scale",
    ),
    *names(f"{_V4}DSV4Metadata", "core_attn_metadata"),
    *names(f"{_V4}DSV4AttnMetadata", "swa_page_indices swa_topk_lengths sparse_page_indices sparse_topk_lengths"),
    *names(
        _V4_POOL,
        "get_extra_key_page_size get_extra_key_bytes_per_token get_extra_key_buffer get_swa_key_page_size "
        "get_swa_key_bytes_per_token get_swa_key_buffer_radix",
    ),
]
