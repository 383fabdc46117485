"""MiniMax-M3's block indexer and attention, in place of the engine's Triton kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat._shared import only
from keysieve.integrations.engines.plugin import EnginesTurn, rehearse
from keysieve.integrations.engines.trial import will_write
from keysieve.integrations.engines.vllm import step as steps
from keysieve.integrations.engines.vllm import watched
from keysieve.integrations.engines.vllm.step import Part
from keysieve.kernels.common.passes import DEFAULT_SCRATCH_BYTES
from keysieve.runtime.sizes import ceil_div


def _parts(metadata: Any, page_size: int) -> tuple[Part | None, Part | None]:
    """The decode rows and the prefill rows. The indexer's metadata and the attention's name these alike."""
    decode, prefill, split = metadata.decode, metadata.prefill, metadata.num_decode_tokens
    decodes = prefills = None
    if metadata.num_decodes:
        decodes = slice(0, split), ks.Batch(decode.block_table, decode.seq_lens, decode.query_start_loc)
    if metadata.num_prefills:
        table = prefill.block_table[:, : ceil_div(prefill.max_seq_len, page_size)]
        batch = ks.Batch(table, prefill.seq_lens, prefill.cu_seqlens_q, max_queries=prefill.max_query_len)
        prefills = slice(split, metadata.num_actual_tokens), batch
    return decodes, prefills


def _every_kind(like: Tensor) -> list[Part]:
    new = functools.partial(like.new_empty, dtype=torch.int32)
    return [(slice(0, 1), ks.Batch(new(1, 1), new(1), starts)) for starts in (None, new(2))]


def reserve_workspace(self: Any) -> None:
    """All that the pass which measures memory calls."""
    if self.topk_indices_buffer is not None:
        self.topk_indices_buffer.new_empty(DEFAULT_SCRATCH_BYTES, dtype=torch.uint8)
    raise EnginesTurn


def select(
    self: Any,
    index_query: Tensor,
    *,
    attention_block_table: Any = None,
    sparse_block_table_out: Any = None,
    sparse_context_lens_out: Any = None,
    block_page_stride: Any = None,
) -> tuple[Tensor | None, ...]:
    """Returns the decode rows' blocks and the prefill rows', as [heads, rows, k] views of the engine's buffer."""
    context, step = steps.current()
    only("attention_block_table", attention_block_table, None)
    only("score_type", self.score_type, "max")
    only("whether there is a topk_indices_buffer", self.topk_indices_buffer is not None, True)
    steps.leave_if_profiling(context, index_query)
    metadata, cache = context.attn_metadata[self.index_cache.prefix], ks.IndexCache(self.index_cache.kv_cache)
    q = index_query.view(-1, self.num_index_heads, self.index_head_dim)
    options = {"block_size": self.block_size, "first": self.init_blocks, "local": self.local_blocks}

    def run(rows: slice, batch: ks.Batch) -> Tensor:
        return watched.select_blocks(q[rows], cache, batch, self.topk_blocks, self.topk_indices_buffer[rows], **options)

    rehearse(lambda: [run(*part) for part in _every_kind(q)])
    parts = step.once(id(metadata), lambda: _parts(metadata, cache.page_size))
    return tuple(None if part is None else run(*part).transpose(0, 1) for part in parts)


def _cache(impl: Any, layer: Any, pages: Tensor) -> ks.KVCache:
    """`pages` is [pages, kv_heads, page_size, 2 × dim], with each key before its value."""
    scales = {}
    if impl.use_fp8_kv:
        only("the FP8 cache's dtype", impl.kv_cache_fp8_dtype, torch.float8_e4m3fn)
        only("the number of cache scales", layer._k_scale.numel() + layer._v_scale.numel(), 2)
        pages, scales = (
            pages.view(torch.float8_e4m3fn),
            {"k_scale": layer._k_scale_float, "v_scale": layer._v_scale_float},
        )
    k, v = pages.transpose(1, 2).chunk(2, dim=-1)
    return ks.KVCache(k, v, **scales)


def attend(self: Any, layer: Any, query: Tensor, kv_cache: Tensor, output: Tensor) -> Tensor:
    context, step = steps.current()
    steps.leave_if_profiling(context, query)
    metadata, cache = context.attn_metadata[layer.layer_name], _cache(self, layer, kv_cache)
    q, out = (tensor.view(-1, self.num_heads, self.head_size) for tensor in (query, output))

    def run(rows: slice, batch: ks.Batch) -> ks.AttentionState:
        state = ks.AttentionState(out[rows], q.new_empty(rows.stop - rows.start, self.num_heads, dtype=torch.float32))
        blocks = layer.topk_indices_buffer[rows]
        will_write(state.out)
        return ks.block_attention(
            q[rows], cache, batch, blocks, scale=self.scale, block_size=self.block_size, out=state
        )

    rehearse(lambda: [run(*part) for part in _every_kind(q)])
    for part in filter(None, step.once(id(metadata), lambda: _parts(metadata, cache.page_size))):
        run(*part)
    return output
