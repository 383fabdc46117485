"""SGLang on a real Hopper, beside vLLM. vLLM's builds of DeepGEMM, FlashMLA and FlashAttention-3 stand in for its own.

Its Triton kernels, those that it builds with nvcc, and FlashInfer are real. The times of such an engine mean nothing.
"""

import importlib
import os
import sys
import types

import pytest
import torch

from tests.integrations.engines.sglang import absent, compiled


def install():
    """Call it before anything imports SGLang. It cannot be undone."""
    global _deep_gemm, _flash_mla, _flash_attention
    _deep_gemm = importlib.import_module("vllm.utils.deep_gemm")
    _deep_gemm.get_num_sms()  # which loads its build, before the name means ours
    _flash_mla = importlib.import_module("vllm.v1.attention.ops.flashmla")
    _flash_attention = importlib.import_module("vllm.vllm_flash_attn")
    os.environ["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"  # the Rust one does not start under torch 2.11
    absent.stand_in(sys.modules[__name__], *absent.WHEELS)
    from sglang.srt.layers.layernorm import RMSNorm

    patches = pytest.MonkeyPatch()
    patches.setattr(RMSNorm, "forward_cuda", RMSNorm.forward_native)
    patches.setattr("sglang.srt.layers.attention.dsa_backend.flash_attn_with_kvcache", flash_attn_with_kvcache)
    patches.setattr("sglang.kernels.ops.attention.flash_mla_interface.FlashMLASchedMeta", types.SimpleNamespace)


set_pdl = compiled.set_pdl


def get_num_sms():
    return _deep_gemm.get_num_sms()


def set_num_sms(count):
    _deep_gemm.set_num_sms(count)


def get_paged_mqa_logits_metadata(lengths, page_size, sms, **_):
    return _deep_gemm.get_paged_mqa_logits_metadata(lengths.view(len(lengths), -1), page_size, sms)


def fp8_mqa_logits(q, kv, weights, starts, ends, **_):
    """vLLM's build moves each row's first key to column 0, so here all rows start at key 0."""
    return _deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, torch.zeros_like(starts), ends, len(kv[0]))


def fp8_paged_mqa_logits(q, pages, weights, lengths, table, schedule, width, **_):
    return _deep_gemm.fp8_fp4_paged_mqa_logits((q, None), pages, weights, lengths, table, schedule, width)


def get_mla_decoding_metadata(lengths, *_, **__):
    """vLLM's build plans in the call."""
    return lengths.new_zeros(get_num_sms(), 8), lengths.new_zeros(len(lengths) + 1)


def flash_mla_with_kvcache(q, k_cache, head_dim_v, softmax_scale, indices, topk_length, **_):
    options = {"softmax_scale": softmax_scale, "is_fp8_kvcache": True, "indices": indices, "topk_length": topk_length}
    plan = _flash_mla.get_mla_metadata()[0]
    return _flash_mla.flash_mla_with_kvcache(q, k_cache.view(torch.uint8), None, None, head_dim_v, plan, **options)


def flash_mla_sparse_fwd(*arguments, use_legacy=None, return_log2_lse=None, **options):
    return _flash_mla.flash_mla_sparse_fwd(*arguments, **options)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    lists = max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k
    kept = {name: options[name] for name in ("softmax_scale", "causal")}
    return _flash_attention.flash_attn_varlen_func(q, k, v, *lists, fa_version=3, **kept)


def flash_attn_with_kvcache(q, k_cache, v_cache, qv, page_table, cache_seqlens, **options):
    kept = {name: options[name] for name in ("cu_seqlens_q", "max_seqlen_q", "softmax_scale", "causal")}
    pages = {"block_table": page_table, "seqused_k": cache_seqlens, "max_seqlen_k": page_table.shape[1]}
    return _flash_attention.flash_attn_varlen_func(q, k_cache, v_cache, q_v=qv, fa_version=3, **pages, **kept)


def weak_ref_tensor(tensor):
    """A strong one, which only keeps a graph's memory from being shared."""
    return tensor.detach()


def fast_topk_transform_fused(score, lengths, page_table_size_1, cu_seqlens_q, topk, row_starts=None):
    """For a prompt in a graph, whose rows have no more than `topk` keys."""
    assert int(lengths.max()) <= topk
    rows, every = (torch.arange(count, device=score.device) for count in (len(score), topk))
    requests = torch.searchsorted(cu_seqlens_q[1:], rows, right=True).clamp(max=len(page_table_size_1) - 1)
    slots = page_table_size_1[requests[:, None], every.clamp(max=page_table_size_1.shape[1] - 1)]
    return slots.where(every < lengths[:, None], -1).int()
