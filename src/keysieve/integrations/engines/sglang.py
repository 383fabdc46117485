"""Where keysieve enters SGLang 1.0."""

import math
from typing import Any

from torch import Tensor

from keysieve.compat import deep_gemm, flash_mla, sglang
from keysieve.compat._shared import only
from keysieve.integrations.engines.hooks import Hook


def _paged_mqa_logits(
    self: Any,
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_metadata: Tensor,
    max_len: int,
    clean_logits: bool = False,
) -> Tensor:
    return deep_gemm.fp8_paged_mqa_logits(
        q_fp8, kv_cache_fp8, weights, context_lens, block_table, None, max_len, clean_logits
    )


def _decode(
    q: Tensor,
    k_cache: Tensor,
    block_table: Any,
    cache_seqlens: Any,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Any = None,
    descale_k: Any = None,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    kv_format: str | None = None,
    *,
    use_legacy: bool = True,
    heads_per_group: int = 0,
) -> tuple[Tensor, Tensor]:
    only("descale_q", descale_q, None)
    only("descale_k", descale_k, None)
    only("kv_format", kv_format, None, "V32")
    only("use_legacy", use_legacy, True)  # the other layouts have the same sizes
    only("heads_per_group", heads_per_group, 0)
    return flash_mla.flash_mla_with_kvcache(
        q,
        k_cache,
        None,
        None,
        head_dim_v,
        None,
        None,
        softmax_scale,
        causal,
        is_fp8_kvcache,
        indices,
        attn_sink,
        extra_k_cache,
        extra_indices_in_kvcache,
        topk_length,
        extra_topk_length,
    )


def _prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    use_legacy: bool = True,
) -> tuple[Tensor, None, Tensor]:
    """SGLang asks for `lse` in base 2, and never reads the largest logits."""
    only("use_legacy", use_legacy, True)
    out, _, lse = flash_mla.flash_mla_sparse_fwd(
        q, kv, indices, sm_scale, d_v, attn_sink, topk_length, return_max_logits=False
    )
    return out, None, lse.div_(math.log(2))


_OPS = "sglang.kernels.ops.attention"
HOOKS = [
    Hook("topk", f"{_OPS}.dsv4.topk:topk_transform_paged_v2", sglang.topk_transform_paged_v2),
    Hook("topk", f"{_OPS}.dsv4.topk:topk_transform_ragged_v2", sglang.topk_transform_ragged_v2),
    Hook("topk", f"{_OPS}.dsv4.topk:topk_transform_packed_v2", sglang.topk_transform_packed_v2),
    Hook("indexer", "sglang.srt.layers.attention.dsa.dsa_indexer:Indexer._paged_mqa_logits", _paged_mqa_logits),
    Hook(
        "indexer",
        f"{_OPS}.minimax_sparse.prefill.flash_with_topk_idx:flash_prefill_with_topk_index",
        sglang.flash_prefill_with_topk_index,
    ),
    Hook(
        "indexer",
        f"{_OPS}.minimax_sparse.decode.flash_with_topk_idx:flash_decode_with_topk_idx",
        sglang.flash_decode_with_topk_idx,
    ),
    Hook("attention", f"{_OPS}.flash_mla_interface:flash_mla_with_kvcache", _decode),
    Hook("attention", f"{_OPS}.flash_mla_interface:flash_mla_sparse_fwd", _prefill),
]
