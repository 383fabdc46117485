"""The attention of DeepSeek-V3.2, GLM-5 and GLM-5.3-Flash, in place of FlashAttention-3, FlashMLA and FlashInfer."""

import functools
from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat._shared import only
from keysieve.integrations.engines.crossover import loses_to_prefill_kernels
from keysieve.integrations.engines.plugin import EnginesTurn, Function, is_alone, rehearse
from keysieve.integrations.engines.trial import is_watching, will_return
from keysieve.integrations.engines.vllm import invariance, watched
from keysieve.integrations.engines.vllm import step as steps


def _slots(impl: Any, step: steps.Step, metadata: Any, layer: Any, rows: int, page_size: int) -> Tensor:
    """Our indexer's own slots where they fit. Else the engine's positions are mapped, once for all that share them."""
    from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

    table, start = metadata.block_table, metadata.topk_start
    if impl.index_group_index == 0:
        step.group = impl.index_group
    key = (start, rows, table.data_ptr(), page_size)
    if impl.index_group_index and step.group is impl.index_group and key in step.group_slots:
        return step.group_slots[key]
    # A draft step that reuses an earlier selection may have moved its rows.
    slots = None if getattr(layer, "skip_topk", True) else step.slots_from(layer.indexer, table, page_size)
    if slots is not None and start + rows <= len(slots):
        slots = slots[start : start + rows]
    else:
        positions = impl.topk_indices_buffer[start : start + rows]
        slots = triton_convert_req_index_to_global_index(
            metadata.req_id_per_token[:rows], table, positions, BLOCK_SIZE=page_size, NUM_TOPK_TOKENS=positions.shape[1]
        )
    if step.group is impl.index_group:
        step.group_slots[key] = slots
    return slots


def _cache(impl: Any, pages: Tensor, layer: Any) -> ks.LatentCache:
    if impl.kv_cache_dtype in ("fp8", "fp8_e4m3"):  # as FlashInfer keeps it
        return ks.LatentCache(pages.view(torch.float8_e4m3fn), scale=float(layer._k_scale_float or 1.0))
    only("kv_cache_dtype", impl.kv_cache_dtype, "auto", "bfloat16", "fp8_ds_mla")
    return ks.LatentCache(pages.view(torch.uint8) if impl.kv_cache_dtype == "fp8_ds_mla" else pages)


def forward_mqa(
    self: Any,
    q: Tensor | tuple[Tensor, Tensor],
    kv_c_and_k_pe_cache: Tensor,
    attn_metadata: Any,
    layer: Any,
) -> tuple[Tensor, None]:
    """With sharded queries a layer calls twice: for its decode rows, and for its share of the others."""
    step = steps.current()[1]
    if self.index_group_index == 0 and (attn_metadata.topk_start == 0 or step.group is not self.index_group):
        step.group, step.group_slots = None, {}
    if (is_deferred := getattr(self, "use_index_group_remap", None)) and is_deferred():
        raise EnginesTurn("its indexer leaves the lists to its own back end")
    q, rope = (q, None) if isinstance(q, Tensor) else q
    only("dcp_world_size", self.dcp_world_size, 1)
    only("pcp_world_size", self.pcp_world_size, 1)
    only("the index group", type(self.index_group).__name__, "SparseMLAIndexGroup")  # not one in host memory
    only("kv_lora_rank", self.kv_lora_rank, 512)
    only("the queries' dtype", q.dtype, torch.bfloat16)
    rows, heads, _ = q.shape
    packed = self.kv_cache_dtype == "fp8_ds_mla"
    only("qk_rope_head_dim", self.qk_rope_head_dim, 64, *[0] * (not packed))  # the 656 bytes would hold zeros for it
    rope = rope if self.qk_rope_head_dim else None
    widens_keys = packed and rows > attn_metadata.num_decode_tokens and not self.fp8_use_mixed_batch
    cache = _cache(self, kv_c_and_k_pe_cache, layer)
    only("block_size", attn_metadata.block_size, cache.page_size)
    invariant = invariance.is_on()
    attend = functools.partial(ks.sparse_attention, cache=cache, scale=self.scale, batch_invariant=invariant)
    rehearse(lambda: _every_kind(self, layer, attend, q))
    if widens_keys and not invariant and not is_alone("attention"):
        keys = (attn_metadata.num_decodes + attn_metadata.num_prefills) * attn_metadata.max_seq_len
        if loses_to_prefill_kernels(rows, heads, keys):
            raise EnginesTurn(f"its prefill kernel is the faster for some steps at {heads} heads")
    slots = _slots(self, step, attn_metadata, layer, rows, cache.page_size)
    if is_watching():
        reference = watched.attention_of([q] if rope is None else [q, rope], [(cache, slots)], self.scale)
        will_return(lambda result, some: some(result[0]), reference=reference)
    return attend(q, q_rope=rope, slots=slots).out, None


def _every_kind(impl: Any, layer: Any, attend: Function, like: Tensor) -> None:
    """This rank's heads, and all of them for sharded queries."""
    from vllm.v1.attention.ops import shardq

    slots = like.new_empty(1, impl.topk_indices_buffer.shape[1], dtype=torch.int32)
    for ranks in {1, shardq.get_tp_group().world_size if layer.use_shardq else 1}:
        attend(like.new_empty(1, ranks * impl.num_heads, impl.head_size), slots=slots)


def converting_anew(theirs: Function) -> Function:
    """The engine maps positions in the first layer of a group, for all. If that layer was ours, it has not."""

    @functools.wraps(theirs)
    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        place = self.index_group_index
        if place and steps.current()[1].group is self.index_group:
            self.index_group_index = 0
        try:
            return theirs(self, *arguments, **keywords)
        finally:
            self.index_group_index = place

    return call
