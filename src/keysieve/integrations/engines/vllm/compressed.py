"""The attention of DeepSeek-V4 and V4.1, over a window and compressed keys: in place, with unpadded heads."""

import functools
from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat._shared import only
from keysieve.integrations.engines.crossover import loses_to_prefill_kernels
from keysieve.integrations.engines.plugin import is_alone, rehearse
from keysieve.integrations.engines.trial import is_watching, will_write
from keysieve.integrations.engines.vllm import step as steps
from keysieve.integrations.engines.vllm import watched
from keysieve.runtime.sizes import ceil_div

_SELECTED, _ALL_VISIBLE = 4, 128  # the compression of V4's layers that attend to such keys. All of V4.1's select.
_NARROWEST_LIST = 128  # the engine's lists of all visible keys double from here


def _all_visible(metadata: Any, window: Any, rows: slice, decode: bool, page_size: int) -> Tensor:
    """The engine lists slots for decode, and positions for prefill.

    A graph sees the widest list, but a step rewrites only the columns that it needs, so the lengths must be applied.
    """
    if decode:
        listed = metadata.c128a_global_decode_topk_indices[:, 0]
        columns = torch.arange(listed.shape[1], device=listed.device)
        return torch.where(columns < metadata.c128a_decode_topk_lens[:, None], listed, -1)
    positions, table = metadata.c128a_prefill_topk_indices, metadata.block_table
    keys = torch.arange(positions.shape[1], dtype=torch.int32, device=table.device)
    slots: Tensor = table[:, (keys // page_size).clamp_(max=table.shape[1] - 1)] * page_size + keys % page_size
    return slots[window.token_to_req_indices[rows]].masked_fill_(positions < 0, -1)


def _selected(layer: Any, step: steps.Step, metadata: Any, window: Any, rows: slice, page_size: int) -> Tensor:
    from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens

    slots = step.slots_from(layer.indexer, metadata.block_table, page_size)
    if slots is not None and rows.stop <= len(slots):
        return slots[rows]
    valid, requests = window.is_valid_token[rows], window.token_to_req_indices[rows]
    slots, _ = compute_global_topk_indices_and_lens(
        layer.topk_indices_buffer[rows], requests, metadata.block_table, page_size, valid
    )
    return torch.where(valid[:, None], slots, -1)


def _widest_list(layer: Any) -> int:
    if layer.compress_ratio != _ALL_VISIBLE:
        return int(layer.topk_indices_buffer.shape[1])
    return ceil_div(layer.max_model_len, _ALL_VISIBLE * _NARROWEST_LIST) * _NARROWEST_LIST


def _list_widths(layer: Any) -> set[int]:
    most = _widest_list(layer)
    if layer.compress_ratio != _ALL_VISIBLE:
        return {most}
    return {min(_NARROWEST_LIST << doublings, most) for doublings in range(most.bit_length())}


def forward_mqa(self: Any, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
    only("compress_ratio", self.compress_ratio, 0, 1, _SELECTED, _ALL_VISIBLE)
    _attend(self, q, positions, output, self if self.compress_ratio > 1 else None)


def forward_mqa_v41(self: Any, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
    """Layers may read an earlier one's compressed keys."""
    only("use_pcp", self.use_pcp, False)
    only("kv_mxfp8", self.kv_mxfp8, False)
    owner = self._static_forward_context[self.compressed_cache_prefix] if self.compress_ratio else None
    _attend(self, q, positions, output, owner)


def _attend(self: Any, q: Tensor, positions: Tensor, output: Tensor, owner: Any) -> None:
    """`owner` is the layer that has the compressed keys, or None with a window alone."""
    context, step = steps.current()
    heads, ratio = self.n_local_heads, self.compress_ratio
    only("the queries' dtype", q.dtype, torch.bfloat16)
    steps.leave_if_profiling(context, q, 0 if owner is None else (4 + 4 + 1) * len(q) * _widest_list(self))
    window = context.attn_metadata[self.swa_cache_layer.prefix]
    metadata: Any = None if owner is None else context.attn_metadata[owner.prefix]
    only("the window's cache_slot_mapping", window.cache_slot_mapping, None)  # context parallelism
    only("the cache's dtype", self.swa_cache_layer.kv_cache.dtype, torch.uint8, torch.bfloat16)  # e4m3 has a scale
    cache = ks.LatentCache(self.swa_cache_layer.kv_cache)
    compressed = None if owner is None else ks.LatentCache(owner.kv_cache)
    only("the window's block_size", window.block_size, cache.page_size)
    if compressed is not None:
        only("block_size", metadata.block_size, ratio * compressed.page_size)
    attend = functools.partial(ks.sparse_attention, cache=cache, scale=self.scale, sinks=self.attn_sink[:heads])

    def every_kind() -> None:
        new = functools.partial(q.new_empty, 1, dtype=torch.int32)
        extras = [None] if compressed is None else [(compressed, new(width)) for width in _list_widths(self)]
        for width in {self.window_size, self.window_size + getattr(self, "max_image_tokens", 0)}:
            for extra in extras:
                attend(q[:1, :heads], slots=new(width), extra=extra)

    rehearse(every_kind)
    decodes, prefills = window.num_decode_tokens, window.num_prefill_tokens
    for decode, rows in ((True, slice(0, decodes)), (False, slice(decodes, decodes + prefills))):
        if rows.start == rows.stop:
            continue
        if not decode and not is_alone("attention") and loses_to_prefill_kernels(prefills, heads):
            caches = (None if owner is None else owner.kv_cache, self.swa_cache_layer.kv_cache)
            self._forward_prefill(q[decodes:], positions[decodes:], *caches, output[decodes:], metadata, window)
            continue
        extra = None
        if compressed is not None and ratio != _ALL_VISIBLE:
            extra = compressed, _selected(self, step, metadata, window, rows, compressed.page_size)
        elif compressed is not None:
            listed = functools.partial(_all_visible, metadata, window, rows, decode, compressed.page_size)
            extra = compressed, step.once((id(metadata), decode), listed)
        recent = (window.decode_swa_indices if decode else window.prefill_swa_indices).flatten(1)
        out = ks.AttentionState(output[rows, :heads], q.new_empty(len(recent), heads, dtype=torch.float32))
        if is_watching():
            sources = [(cache, recent), *([extra] if extra else [])]
            reference = watched.attention_of([q[rows, :heads]], sources, self.scale, self.attn_sink[:heads])
            will_write(out.out, reference=reference)
        attend(q[rows, :heads], slots=recent, extra=extra, out=out)
    step.selected = None  # V4.1's indexers share their cache's name, so a later layer could take it for its own
