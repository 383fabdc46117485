"""The kernels that vLLM ships as machine code, in plain torch. Of keysieve they use only the caches' byte formats."""

import importlib
import itertools
import math
import sys
import types

import torch

import keysieve as ks

FP8 = torch.float8_e4m3fn


def slots_of(pages, page_size, start, count):
    positions = torch.arange(int(start), int(start) + int(count))
    return pages[positions // page_size].long() * page_size + positions % page_size


def attention(q, keys, values, scale, mask=None, sinks=None):
    """For `q` [rows, heads, dim] and keys [keys, heads or 1, dim]. The lse is [heads, rows]."""
    logits = q.double().transpose(0, 1) @ keys.double().permute(1, 2, 0) * scale
    logits = logits if mask is None else logits.masked_fill(~mask, -math.inf)
    lse = logits.logsumexp(-1)
    total = lse if sinks is None else torch.logaddexp(lse, sinks.double()[:, None])
    weights = (logits - total[..., None]).exp().nan_to_num(0)
    return (weights @ values.double().transpose(0, 1)).transpose(0, 1).to(q.dtype), lse.float()


def flash_attn_varlen_func(q, k, v, *, cu_seqlens_q, softmax_scale, causal=False, q_v=None, out=None, **options):
    results = []
    for request, (start, end) in enumerate(itertools.pairwise(cu_seqlens_q)):
        if q_v is None:
            rows, some = q[start:end], slice(*options["cu_seqlens_k"][request : request + 2])
            keys, values = k[some], v[some]
        else:  # pages of one token
            some = options["block_table"][request, : options["seqused_k"][request]].long()
            rows, values = torch.cat([q_v[start:end], q[start:end]], -1), v[some, 0]
            keys = torch.cat([values, k[some, 0]], -1)
        mask = torch.ones(len(rows), len(keys), dtype=torch.bool).tril(len(keys) - len(rows)) if causal else None
        results.append(attention(rows, keys, values, softmax_scale, mask))
    outs, lses = zip(*results, strict=True)
    joined = torch.cat(outs) if out is None else out.copy_(torch.cat(outs))
    return (joined, torch.cat(lses, 1)) if options.get("return_softmax_lse") else joined


def listed_attention(q, sources, scale, sinks, out):
    """`sources` holds (a reader of slots, slots [rows, k], how many of each row's count or None)."""
    out, lse = q.new_empty(*q.shape[:2], 512) if out is None else out, torch.empty(q.shape[:2])
    for row in range(len(q)):
        lists = [(read, slots[row, : None if counts is None else counts[row]]) for read, slots, counts in sources]
        keys = torch.cat([read(slots[slots >= 0].long()) for read, slots in lists])[:, None]
        values, total = attention(q[row, None], keys, keys[..., :512], scale, sinks=sinks)
        out[row], lse[row] = values[0], total[:, 0]
    return out, lse


def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None, out=None):
    out, lse = listed_attention(q, [(lambda at: kv[at, 0], indices[:, 0], topk_length)], sm_scale, attn_sink, out)
    return out, None, lse


def flash_mla_with_kvcache(q, k_cache, indices, softmax_scale, attn_sink=None, out=None, **options):
    lists = [(k_cache, indices, options.get("topk_length"))]
    lists.append([options.get(f"extra_{name}") for name in ("k_cache", "indices_in_kvcache", "topk_length")])
    format = "fp8_nope" if options.get("kv_format") == "V32_NO_ROPE" else None
    sources = [(ks.LatentCache(pages, format).read, at.flatten(0, 1), n) for pages, at, n in lists if pages is not None]
    out = None if out is None else out.flatten(0, 1)
    out, lse = listed_attention(q.flatten(0, 1), sources, softmax_scale, attn_sink, out)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).mT


def scores(q, weights, keys):
    return (weights.double() @ (q.double() @ keys.double().T).relu()).float()


def mqa_logits(q, kv, weights, starts, ends, width, logits_dtype):
    logits, keys = torch.full((len(starts), width), math.nan), kv[0].float() * kv[1][:, None]
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        logits[row, : end - start] = scores(q[0][row], weights[row], keys[start:end])
    return logits


def paged_mqa_logits(q, pages, weights, lengths, table, schedule, width, logits_dtype):
    cache, logits = ks.IndexCache(pages), torch.full((lengths.numel(), width), math.nan)
    for row, (query, length) in enumerate(zip(q[0].flatten(0, 1), lengths.flatten(), strict=True)):
        keys = cache.read(slots_of(table[row // lengths.shape[1]], cache.page_size, 0, length))
        logits[row, :length] = scores(query, weights[row], keys)
    return logits


def top_k_per_row_prefill(logits, starts, ends, out, rows, stride0, stride1, k):
    for row in range(rows):
        best = logits[row, starts[row] : ends[row]].argsort(descending=True, stable=True)[:k]
        out[row], out[row, : len(best)] = -1, best


def top_k_per_row_decode(logits, each, lengths, out, rows, stride0, stride1, k):
    top_k_per_row_prefill(logits, [0] * rows, lengths.flatten(), out, rows, stride0, stride1, k)


def cp_gather_indexer_k_quant_cache(pages, keys, scales, table, bounds):
    size, planes = pages.shape[1], pages.flatten(1)
    for request, (start, end) in enumerate(itertools.pairwise(bounds)):
        slots = slots_of(table[request], size, 0, end - start)
        page, at = slots // size, slots % size
        keys[start:end] = planes[:, : 128 * size].unflatten(1, (size, 128))[page, at].view(FP8)
        scales[start:end] = planes[:, 128 * size :].unflatten(1, (size, 4))[page, at]


def gather_latents(pages, target, table, bounds, starts):
    cache = ks.LatentCache(pages)
    for request, (start, end) in enumerate(itertools.pairwise(bounds)):
        first = 0 if starts is None else starts[request]
        target[start:end] = cache.read(slots_of(table[request], cache.page_size, first, end - start))


def gather_and_maybe_dequant_cache(pages, target, table, bounds, requests, tokens, dtype, scale, starts):
    gather_latents(pages, target, table, bounds, starts)


def cp_gather_and_upconvert_fp8_kv_cache(pages, target, table, firsts, requests, starts, *host):
    gather_latents(pages, target, table, [*firsts[:requests], len(target)], starts)


def concat_mla_q(content, rope, out):
    out[:, : content.shape[1]] = torch.cat([content, rope], -1)


def normed(x, eps):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


def fused_minimax_m3_qknorm_rope_kv_insert(qkv, *arguments):
    """Without the norms' weights. A wave stands in for RoPE, so that a repeated token's keys do not tie."""
    positions, heads, kv_heads, _, eps, _, _, index_heads, slots, index_slots = arguments[3:13]
    pages, index_pages, size, q_out, index_out, dtype = arguments[13:19]
    waved = qkv.unflatten(1, (-1, 128)) + (positions[:, None, None] * torch.arange(128)).sin()
    q, k, v, index_q, index_k = normed(waved, eps).split([heads, kv_heads, kv_heads, index_heads, 1], 1)
    q_out[:], index_out[:] = q.flatten(1), index_q.flatten(1)
    live, pages = (slots >= 0).nonzero()[:, 0], pages if dtype == "auto" else pages.view(FP8)
    pages[slots[live] // size, :, slots[live] % size] = torch.cat([k, v], -1)[live].to(pages.dtype)
    index_pages[index_slots[live] // size, index_slots[live] % size] = index_k[live, 0].to(index_pages.dtype)


def fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(q, kv, pages, slots, positions, table, heads, eps, size, *_):
    """Without RoPE. The padding heads get NaN, so that reading them shows."""
    ks.LatentCache(pages[:, : size * 584].unflatten(1, (size, 584))).write(slots, kv[: len(slots)])
    return torch.nn.functional.pad(normed(q, eps).to(q.dtype), (0, 0, 0, heads - q.shape[1]), value=math.nan)


def compress_in_triton(store_full_kv, store_full_fp8, **arguments):
    """The engine's own kernel for other GPUs."""
    from vllm.models.deepseek_v4.compressor import compress_norm_rope_store_triton

    compress_norm_rope_store_triton(**arguments)


def attention_layers_alone(model, input_ids, positions, intermediate_tensors, inputs_embeds=None):
    """DeepSeek-V4 without its experts and hyper-connections."""
    hidden = model.embed_input_ids(input_ids)
    for layer in model.layers:
        hidden = hidden + layer.attn(positions, layer.attn_norm(hidden), None)
    return model.norm(hidden)


def fused_add_rms_norm(x, residual, weight, eps):
    x.copy_(normed(residual.add_(x), eps) * weight)


def gemma_norm(layer, x, residual=None, mxfp8=False):
    total = x if residual is None else x + residual
    out = normed(total, layer.variance_epsilon).to(x.dtype)
    return out if residual is None else (out, total)


def rms_norm(out, x, weight, eps):
    out.copy_(normed(x, eps) * (1 if weight is None else weight))


def vocab_parallel_embedding(out, tokens, weight, first, end, *padding):
    inside = (tokens >= first) & (tokens < end)
    out.copy_(weight[(tokens - first) * inside] * inside[..., None])


def everywhere(patches, module, name, function):
    old = getattr(importlib.import_module(module), name)
    for holder in [one for key, one in sys.modules.items() if key.startswith("vllm") and vars(one).get(name) is old]:
        patches.setattr(holder, name, function)


def install_operators():
    """Before the engine's layers are imported, as some of them ask what the GPU supports."""
    for name in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, name, lambda capability: False)
    for name in ("silu_and_mul", "silu_and_mul_with_clamp"):  # looked up, though torch's own is then used
        setattr(torch.ops._C, name, None)
    torch.ops._C_cuda_utils.get_max_shared_memory_per_block_device_attribute = lambda _: 227 << 10
    for namespace, functions in {
        torch.ops._C: (
            rms_norm,
            vocab_parallel_embedding,
            fused_add_rms_norm,
            top_k_per_row_prefill,
            top_k_per_row_decode,
            fused_minimax_m3_qknorm_rope_kv_insert,
            fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert,
        ),
        torch.ops._C_cache_ops: (
            cp_gather_indexer_k_quant_cache,
            gather_and_maybe_dequant_cache,
            cp_gather_and_upconvert_fp8_kv_cache,
            concat_mla_q,
        ),
    }.items():
        for function in functions:
            setattr(namespace, function.__name__, function)


def install_libraries(patches):
    from vllm.utils import deep_gemm

    everywhere(patches, "vllm.vllm_flash_attn", "flash_attn_varlen_func", flash_attn_varlen_func)
    for function in (flash_mla_sparse_fwd, flash_mla_with_kvcache):
        everywhere(patches, "vllm.v1.attention.ops.flashmla", function.__name__, function)
    in_cute_dsl = {
        "deepseek_v32.nvidia.ops.fused_q_cutedsl": {
            "fused_q_cutedsl": None,
            "is_fused_q_cutedsl_supported": lambda *_, **__: False,
        },
        "deepseek_v4.nvidia.ops.sparse_attn_compress_cutedsl": {
            "_SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL": compress_in_triton
        },
        "minimax_m3.nvidia.ops.index_decode_score": {"minimax_m3_index_decode_score_cutedsl": None},
        "minimax_m3.nvidia.ops.dense_gemm1_mxfp8": {"can_fuse_gemm1": lambda *_: False},
        "minimax_m3.nvidia.ops.finalize_allreduce_norm": {
            "init_fused_moe_finalize": None,
            "supports_fused_moe_finalize": lambda _: False,
        },
    }
    passes = types.SimpleNamespace(
        PostGradPassManager=None
    )  # a drafter imports it, and it names every compiled operator
    patches.setitem(sys.modules, "vllm.compilation.passes.pass_manager", passes)
    for name, members in in_cute_dsl.items():
        patches.setitem(sys.modules, f"vllm.models.{name}", types.SimpleNamespace(**members))
    patches.setattr("vllm.models.minimax_m3.nvidia.model.MiniMAXGemmaRMSNorm.forward", gemma_norm)
    patches.setattr("vllm.models.deepseek_v4.nvidia.model.DeepseekV4Model.forward", attention_layers_alone)
    everywhere(patches, "vllm.utils.import_utils", "has_deep_gemm", lambda: True)
    everywhere(patches, "vllm.v1.sample.ops.topk_topp_sampler", "apply_top_k_top_p", lambda logits, *_, **__: logits)
    patches.setattr(torch, "mm", lambda a, b, out_dtype=None: a.to(out_dtype or a.dtype) @ b.to(out_dtype or b.dtype))
    patches.setattr("triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: [0.0])
    patches.setattr(deep_gemm, "_lazy_init", lambda: None)
    everywhere(patches, "vllm.utils.deep_gemm", "get_num_sms", lambda: 132)
    patches.setattr(deep_gemm, "_fp8_fp4_mqa_logits_impl", mqa_logits)
    patches.setattr(deep_gemm, "_fp8_fp4_paged_mqa_logits_impl", paged_mqa_logits)
    patches.setattr(deep_gemm, "_get_paged_mqa_logits_metadata_impl", lambda *_: torch.zeros(1, 2, dtype=torch.int32))
