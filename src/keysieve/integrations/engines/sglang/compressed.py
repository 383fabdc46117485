"""DeepSeek-V4's indexer, and its and V4.1's attention. Both read the pages in place, and skip the padding heads."""

import functools
from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat._shared import only
from keysieve.integrations.engines import ties
from keysieve.integrations.engines.crossover import loses_to_prefill_kernels
from keysieve.integrations.engines.plugin import EnginesTurn, rehearse
from keysieve.integrations.engines.trial import is_watching, pin, will_return, will_write
from keysieve.kernels.common.sources import FlashMla
from keysieve.kernels.sm90.attention_fwd.plan import KEYS, TILE_EDGES
from keysieve.ops.attention.sparse import FLASH_MLA
from keysieve.runtime.device import is_capturing

_INDEX_PAGE_SIZE, _KEY_BYTES = 64, 584


def _batch(forward_batch: Any, step: Any, rows: int) -> ks.Batch:
    """The engine gives each row a line of the table. In a plain prefill, a request's rows can share their keys."""
    from sglang.srt.runtime_context import get_parallel

    table, seen = step.page_table[:rows], step.compressed_seq_lens[:rows].flatten()
    rewritten = forward_batch._original_forward_mode is not None or forward_batch.tbo_parent_token_range is not None
    plain = forward_batch.forward_mode.name == "EXTEND" and not (rewritten or step.use_prefill_cuda_graph)
    if not plain or get_parallel().attn_cp_size != 1 or is_capturing(seen):
        return ks.Batch(table, seen)
    starts = torch.nn.functional.pad(forward_batch.extend_start_loc.int(), (0, 1), value=rows)
    return ks.Batch(table[starts[:-1].clamp(max=rows - 1)], starts[1:], starts, visible=seen)


def forward_c4_indexer(
    self: Any,
    x: Tensor,
    q_lora: Tensor,
    c4_indexer: Any,
    forward_batch: Any,
    alt_streams: Any = None,
    enable_multi_stream: bool = False,
    q_lora_ready: Any = None,
    skip_compressor: bool = False,
    q_lora_quant: Any = None,
) -> None:
    from sglang.srt.environ import envs
    from sglang.srt.layers.attention.dsv4.indexer import get_global_indexer_capturer

    if forward_batch.forward_mode.is_idle():
        raise EnginesTurn
    chosen = envs.SGLANG_OPT_USE_TILELANG_INDEXER.get() or envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.get()
    if chosen or not self.dsa_topk_backend.should_use_topk_v2():
        raise EnginesTurn("another scorer or top-k was asked for")
    step, core = self.forward_metadata.indexer_metadata, self.forward_metadata.core_metadata
    only("use_fp4_indexer", c4_indexer.use_fp4_indexer, False)
    only("hisparse_coordinator", self.hisparse_coordinator, None)
    only("the indexer's capturer", get_global_indexer_capturer(), None)
    only("compressed_page_size", step.compressed_page_size, _INDEX_PAGE_SIZE)
    rows, slots, positions = len(x), core.c4_sparse_page_indices, core.c4_sparse_raw_indices
    if not 0 < rows <= min(map(len, (q_lora, core.positions, step.page_table, step.compressed_seq_lens, slots))):
        raise EnginesTurn("it pads or cuts the rows")

    given = {"x": x, "q_lora": q_lora[:rows], "positions": core.positions[:rows], "forward_batch": forward_batch}
    if enable_multi_stream:
        streams = {"alt_streams": alt_streams, "q_lora_ready": q_lora_ready}
        q, weights = self._forward_prepare_multi_stream(c4_indexer=c4_indexer, **given, **streams)
    else:
        options = {"skip_compressor": skip_compressor, "q_lora_quant": q_lora_quant if len(q_lora) == rows else None}
        q, weights = self._forward_prepare_normal(c4_indexer=c4_indexer, **given, **options)
    pages = self.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=c4_indexer.layer_id)
    cache, k = ks.IndexCache(pages.unflatten(1, (_INDEX_PAGE_SIZE, 1, -1))), slots.shape[1]

    def prefill_kinds() -> None:
        new = functools.partial(q.new_empty, dtype=torch.int32)
        for batch in (ks.Batch(new(1, 1), new(1)), ks.Batch(new(1, 1), new(1), new(2), visible=new(1))):
            ks.select_tokens(q[:1], weights[:1, :, 0], cache, batch, k, out=ks.Selection(new(1, k), new(1, k)))

    rehearse(prefill_kinds)
    out = ks.Selection(None if positions is None else positions[:rows], slots[:rows])
    scored = q, weights[..., 0], cache, _batch(forward_batch, step, rows)
    if is_watching():
        for method in ("_forward_prepare_multi_stream", "_forward_prepare_normal"):  # they advance the compressor
            pin(self, method, (q, weights))
        will_write(slots[:rows], ties.of_slots(*scored))
        if positions is not None:
            will_write(positions[:rows], ties.of_tokens(*scored))
    ks.select_tokens(*scored, k, out=out)


def _cache(pages: Tensor, page_size: int, key_bytes: int) -> ks.LatentCache:
    only("the bytes of a key", key_bytes, _KEY_BYTES)
    return ks.LatentCache(pages.view(torch.uint8)[:, : page_size * key_bytes].unflatten(1, (page_size, 1, key_bytes)))


def forward_attention(
    self: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    forward_batch: Any,
    compress_ratio: int,
    save_kv_cache: bool = True,
    attn_sink: Tensor | None = None,
    cos_sin_cache: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """The result has the padding heads of `q`. They are left unwritten, as the engine leaves those of `q`."""
    if forward_batch.forward_mode.is_idle():
        raise EnginesTurn
    only("trtllm_attn", self.trtllm_attn, False)
    only("an interleaved cache", self._swa_interleaved, False)
    only("cos_sin_cache", cos_sin_cache, None)
    only("the queries' dtype and rank", (q.dtype, q.dim()), (torch.bfloat16, 3))
    pool, core, rows, heads = (
        self.token_to_kv_pool,
        self.forward_metadata.core_attn_metadata,
        len(q),
        layer.tp_q_head_num,
    )
    if self._use_sparse_prefill(forward_batch, num_qo_tokens=rows) and loses_to_prefill_kernels(rows, heads):
        raise EnginesTurn(f"its prefill kernel is the faster at {heads} heads")
    lists, extra = [core.swa_page_indices, core.swa_topk_lengths, None, None], None
    if compress_ratio:
        lists[2:] = core.sparse_page_indices(compress_ratio), core.sparse_topk_lengths(compress_ratio)
        sizes = pool.get_extra_key_page_size(layer.layer_id), pool.get_extra_key_bytes_per_token(layer.layer_id)
        extra = _cache(pool.get_extra_key_buffer(layer.layer_id), *sizes)
    if any(one is not None and len(one) < rows for one in lists):
        raise EnginesTurn("it pads the lists")
    if save_kv_cache:
        self.store_cache(layer.layer_id, k, forward_batch)
    sizes = pool.get_swa_key_page_size(), pool.get_swa_key_bytes_per_token()
    window, out = _cache(pool.get_swa_key_buffer_radix(layer.layer_id), *sizes), torch.empty_like(q)
    recent, lengths, listed, extra_lengths = (None if one is None else one[:rows] for one in lists)
    state = ks.AttentionState(out[:, :heads], q.new_empty(rows, heads, dtype=torch.float32))
    options = self.softmax_scale, None if attn_sink is None else attn_sink[:heads], None, False

    def attend(listed: Tensor | None) -> None:
        FLASH_MLA.run(
            q[:, :heads], None, window, recent, extra, listed, *options, state, FlashMla(lengths, extra_lengths)
        )

    def every_width() -> None:
        for tiles in TILE_EDGES:
            attend(q.new_empty(rows, KEYS * tiles, dtype=torch.int32))

    if compress_ratio == 128:  # its list is as wide as the step's longest request
        rehearse(every_width)
    will_return(lambda result, some: some(result)[:, :heads])
    attend(listed)
    return out
