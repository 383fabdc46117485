"""Attention when the cache is in host memory (HiSparse).

The engine brings the selected keys into a buffer on the GPU, and we replace only the kernel that then reads them.
"""

from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat._shared import only
from keysieve.integrations.engines.trial import will_return
from keysieve.kernels.common.sources import FlashMla
from keysieve.ops.attention.sparse import FLASH_MLA
from keysieve.ops.merge.states import new_state


def _check_served(impl: Any, q: Tensor) -> None:
    only("dcp_world_size", impl.dcp_world_size, 1)
    only("kv_lora_rank and qk_rope_head_dim", (impl.kv_lora_rank, impl.qk_rope_head_dim), (512, 64))
    only("the queries' dtype", q.dtype, torch.bfloat16)


def in_place_of_flash_attention(
    self: Any,
    q: Tensor | tuple[Tensor, Tensor],
    kv_cache: Tensor,
    topk_indices: Tensor,
    valid_counts: Tensor,
    *,
    layer: Any,
    block_size: int,
    is_decode: bool,
) -> tuple[Tensor, None]:
    """The lists name rows of the cache's memory, in which other layers' pages may lie between this one's."""
    from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view

    q, rope = (q, None) if isinstance(q, Tensor) else q
    _check_served(self, q)
    only("the cache's dtype", kv_cache.dtype, torch.bfloat16)
    cache = ks.LatentCache(flat_kv_row_view(kv_cache, block_size)[0][:, None])
    state = new_state(q, len(q), q.shape[1], cache.value_dim)
    will_return(lambda result, some: some(result[0]))
    FLASH_MLA.run(
        q, rope, cache, topk_indices, None, None, self.scale, None, None, False, state, FlashMla(valid_counts)
    )
    return state.out, None


def in_place_of_flash_mla(
    self: Any,
    q: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    topk_indices: Tensor,
    kernel_metadata: Any,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decode from the FP8 cache, for `q` [requests, rows of each, heads, dim]. Prompts go to another kernel."""
    _check_served(self, q)
    only("kv_cache_dtype", self.kv_cache_dtype, "fp8_ds_mla")
    only("topk_length", topk_length, None)
    cache = ks.LatentCache(kv_c_and_k_pe_cache.view(torch.uint8))
    will_return(lambda result, some: some(result[0].flatten(0, 1)))
    out, lse = ks.sparse_attention(q.flatten(0, 1), cache, topk_indices.flatten(0, 1), scale=self.softmax_scale)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).mT
