"""The kernels that SGLang ships as machine code or builds with nvcc, in plain torch."""

import functools
import types

import torch

import keysieve as ks
from tests.integrations.engines.vllm import compiled as shared


def install(patches):
    from sglang.srt.layers.activation import SiluAndMul
    from sglang.srt.layers.layernorm import LayerNorm, RMSNorm
    from sglang.srt.layers.rotary_embedding import RotaryEmbedding

    patches.setattr(torch, "mm", lambda a, b, out_dtype=None: a.to(out_dtype or a.dtype) @ b.to(out_dtype or b.dtype))
    patches.setattr("sglang.srt.layers.attention.dsa_backend.flash_attn_with_kvcache", flash_attn_with_kvcache)
    patches.setattr("sglang.kernels.ops.attention.flash_mla_interface.FlashMLASchedMeta", types.SimpleNamespace)
    for layer in (SiluAndMul, LayerNorm, RMSNorm, RotaryEmbedding):
        patches.setattr(layer, "forward_cuda", layer.forward_native)


def get_num_sms():
    return 132


def set_pdl(on):
    pass


def get_max_active_clusters(size, occupancy):
    return 7


def topk_plan(*_):
    pass


def fused_store_index_k_cache(keys, pages, slots, *_):
    ks.IndexCache(pages.unflatten(1, (64, 1, 132))).write(slots, keys)


def set_mla_kv_buffer(buffer, slots, latents, rope, *_):
    buffer[slots] = torch.cat([latents, rope], 1)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, **_):
    lists = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return shared.flash_attn_varlen_func(q, k, v, softmax_scale=softmax_scale, causal=causal, **lists)


def argmax(logits, out, *_):
    out.copy_(logits.argmax(1))


def flash_attn_with_kvcache(q, k_cache, v_cache, qv, page_table, cache_seqlens, **options):
    if k_cache is None:
        q, k_cache = qv[..., :0], v_cache[..., :0]
    pages = {"block_table": page_table, "seqused_k": cache_seqlens}
    return shared.flash_attn_varlen_func(q, k_cache, v_cache, q_v=qv, **pages, **options)


def flash_mla_sparse_fwd(*arguments, use_legacy=None, return_log2_lse=None, **options):
    return shared.flash_mla_sparse_fwd(*arguments, **options)


def flash_mla_with_kvcache(k_cache, **options):
    return shared.flash_mla_with_kvcache(k_cache=k_cache.view(torch.uint8), **options)


concat_mla_absorb_q = shared.concat_mla_q


def get_paged_mqa_logits_metadata(*_):
    return torch.zeros(133, 2, dtype=torch.int32)


def fp8_mqa_logits(q, kv, weights, starts, ends, **_):
    """DeepGEMM pads its rows, and the engine's choice of top-k depends on that."""
    logits = torch.stack([shared.scores(*row, kv[0].float() * kv[1][:, None]) for row in zip(q, weights, strict=True)])
    return torch.nn.functional.pad(logits, (0, -logits.shape[1] % 256))[:, : logits.shape[1]]


def fp8_paged_mqa_logits(q, pages, weights, lengths, table, schedule, width, **_):
    return shared.paged_mqa_logits((q,), pages, weights, lengths, table, schedule, width, None)


def _best(scores, lengths, starts, k):
    """Positions from each row's start, the best first."""
    out, starts = (
        torch.empty(len(lengths), k, dtype=torch.int32),
        torch.zeros_like(lengths) if starts is None else starts,
    )
    shared.top_k_per_row_prefill(scores, starts, starts + lengths, out, len(out), 0, 0, k)
    return out


def _slots(positions, tables, page_size):
    pages = tables.gather(1, positions.clamp(min=0).long() // page_size)
    return torch.where(positions < 0, -1, pages * page_size + positions % page_size)


def topk_transform_paged(scores, lengths, tables, out, page_size, plan, positions):
    best = _best(scores, lengths, None, out.shape[1])
    out.copy_(best if tables is None else _slots(best, tables, page_size))
    if positions is not None:
        positions.copy_(best)


def topk_transform_ragged(scores, lengths, starts, offsets, out):
    best = _best(scores, lengths, starts, out.shape[1])
    out.copy_(torch.where(best < 0, -1, best + offsets[:, None]))


def topk_transform_packed(scores, lengths, starts, tables, out, page_size, requests):
    out.copy_(
        _slots(
            _best(scores, lengths, starts, out.shape[1]), tables if requests is None else tables[requests], page_size
        )
    )


def clamp_position(out, lengths):
    out.copy_((lengths - 1).clamp(min=0))


def hadamard_transform(x, out, scale):
    matrix = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * (x.shape[1].bit_length() - 1))
    out.copy_(x.float() @ matrix * scale)


def get_mla_decoding_metadata(lengths, *_, **__):
    return torch.zeros(132, 8, dtype=torch.int32), torch.zeros(len(lengths) + 1, dtype=torch.int32)
