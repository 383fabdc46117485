"""Arguments in the peers' conventions."""

import torch

import keysieve as ks
from tests.helpers import FP8, filled, ints, shuffled_table


def distinct_scores(rows, width):
    return torch.stack([torch.randperm(width) for _ in range(rows)]).float() / 8 - 100


def paged_logits(each=2, heads=32, pages=8):
    """(q, kv_cache, weights, context_lens, block_table), and the longest context."""
    cache, seen = (
        filled(ks.IndexCache.empty(2 * pages, 64)),
        ints(64 * pages, 100)[:, None] + torch.arange(1 - each, 1).int(),
    )
    q, weights = torch.randn(2, each, heads, 128).to(FP8), torch.randn(2 * each, heads)
    return (q, cache.buffer, weights, seen, shuffled_table(2, pages)), 64 * pages


def ragged_logits(heads=32):
    """(q, (keys, scales), weights, starts, ends) for two requests."""
    keys = (torch.randn(512, 128).to(FP8), torch.rand(512) + 0.5)
    return (
        torch.randn(4, heads, 128).to(FP8),
        keys,
        torch.randn(4, heads),
        ints(0, 0, 300, 300),
        ints(299, 300, 511, 512),
    )


def decode_options(width, heads=64):
    """For `flash_mla_with_kvcache`. Request 1 has no keys."""
    cache, indices = filled(ks.LatentCache.empty(8, 64, width)), torch.randint(512, (3, 2, 128), dtype=torch.int32)
    indices[0, :, ::5], indices[1] = -1, -1
    options = {"q": torch.randn(3, 2, heads, cache.dim).bfloat16(), "k_cache": cache.buffer, "indices": indices}
    options |= {"block_table": None, "cache_seqlens": None, "head_dim_v": 512, "is_fp8_kvcache": True}
    if width == 584:
        options |= {
            "extra_k_cache": filled(ks.LatentCache.empty(8, 64, width)).buffer,
            "attn_sink": 4 + torch.randn(heads),
        }
        options |= {"extra_indices_in_kvcache": indices.flip(2), "topk_length": ints(128, 128, 70)}
        options |= {"extra_topk_length": ints(5, 128, 128)}
    return options


def prefill_options(with_sink, heads=64):
    """For `flash_mla_sparse_fwd`. Row 1 has no keys."""
    indices = torch.randint(-20, 320, (3, 1, 128), dtype=torch.int32).clamp(min=-1)
    indices[1] = -1
    options = {
        "q": torch.randn(3, heads, 576).bfloat16(),
        "kv": torch.randn(300, 1, 576).bfloat16(),
        "indices": indices,
    }
    options |= {"sm_scale": 0.05}
    return options | ({"attn_sink": 4 + torch.randn(heads), "topk_length": ints(128, 128, 70)} if with_sink else {})


def minimax_options(page_size, decode):
    """For SGLang's two block indexers: requests of 1,000 and 200 tokens, in lines 2 and 0 of its table."""
    pages = shuffled_table(3, 1024 // page_size)
    options = {"req_to_token": (pages[..., None] * page_size + torch.arange(page_size).int()).flatten(1)}
    options |= {"k_cache": torch.randn(3072, 1, 128).bfloat16(), "v_cache": None, "sink": None, "slot_ids": ints(2, 0)}
    options |= {"seq_lens": ints(1000, 200), "topk": 4, "init_blocks": 1, "local_blocks": 1, "page_size": page_size}
    options |= {"disable_index_value": True, "q": torch.randn(2 if decode else 130, 2, 128).bfloat16()}
    if decode:
        return options | {"max_seqlen": 1000, "block_size": 128}
    options |= {
        "cu_seqlens": ints(0, 120, 130),
        "prefix_lens": ints(880, 190),
        "max_seqlen_q": 120,
        "max_seqlen_k": 1000,
    }
    options |= {"cu_seqblocks_q": options["cu_seqlens"], "max_seqblock_q": 120, "all_seqblock_q": 130}
    return options | {"block_size_q": 1, "block_size_k": 128}
