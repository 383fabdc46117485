"""Where keysieve enters vLLM 0.35."""

import dataclasses
import inspect
import pkgutil
from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat import deep_gemm, flash_mla
from keysieve.compat._shared import only
from keysieve.integrations.engines.hooks import Function, Hook
from keysieve.runtime.sizes import ceil_div

_INDEXER = "vllm.model_executor.layers.sparse_attn_indexer"


def _topk_decode(
    self: Any, logits: Tensor, seq_lens: Tensor, next_n: int, topk_indices: Tensor, topk_tokens: int, max_seq_len: int
) -> None:
    ks.topk(logits, topk_tokens, lengths=self._row_ends(seq_lens, next_n, len(logits)), out=ks.Selection(topk_indices))


def _topk_prefill(
    self: Any, logits: Tensor, row_starts: Tensor | None, row_ends: Tensor, topk_indices: Tensor, topk_tokens: int
) -> None:
    lengths = row_ends if row_starts is None else row_ends - row_starts
    ks.topk(logits, topk_tokens, lengths=lengths, starts=row_starts, out=ks.Selection(topk_indices))


def _select_chunk(chunk: Any, q: Tensor, weights: Tensor, cache: ks.IndexCache, out: Tensor) -> None:
    """A chunk gives each row's [start, end) among its requests' keys, as if those were gathered end to end."""
    rows, bounds = slice(chunk.token_start, chunk.token_end), chunk.cu_seq_lens
    starts = torch.searchsorted(chunk.cu_seqlen_ks, bounds, out_int32=True)
    table = chunk.block_table[: len(bounds) - 1, : ceil_div(chunk.max_seqlen_k, cache.page_size)]
    batch = ks.Batch(table, bounds[1:], starts, visible=chunk.cu_seqlen_ke - chunk.cu_seqlen_ks)
    ks.select_tokens(q[rows], weights[rows], cache, batch, out.shape[1], out=ks.Selection(out[rows]))


def _indexer(
    theirs: Function,
    hidden_states: Any,
    k_cache_prefix: Any,
    kv_cache: Tensor,
    q_quant: Tensor,
    q_scale: Any,
    k: Any,
    weights: Tensor,
    quant_block_size: int,
    scale_fmt: Any,
    topk_tokens: int,
    head_dim: int,
    max_model_len: int,
    total_seq_lens: int,
    topk_indices_buffer: Tensor,
    skip_k_cache_insert: bool,
    use_pcp: bool,
    pcp_shard_decode_requests: bool,
    dense_mha_metadata_layer_name: Any,
    use_fp4_cache: bool = False,
    dcp_rank: int = 0,
    dcp_world_size: int = 1,
    cp_kv_cache_interleave_size: int = 1,
    skip_topk_buffer_clear: bool = False,
    candidate_blocks: Any = None,
    candidate_block_size: int = 0,
    candidate_write: bool = False,
    topk_backend: str = "auto",
    logits_dtype: torch.dtype = torch.float32,
    dcp_direct_topk_max_rows: int = 0,
) -> Any:
    """The engine writes the cache and runs decode, with the prefill hidden. That is then selected from the pages."""
    given = locals()
    arguments = {name: given[name] for name in _INDEXER_PARAMETERS}
    engine = pkgutil.resolve_name(_INDEXER)
    layers, name = engine.get_forward_context().attn_metadata, engine._resolve_layer_name(k_cache_prefix)
    if not isinstance(layers, dict) or layers[name].prefill is None:
        return theirs(**arguments)
    step = layers[name]
    for option, served in (
        ("use_pcp", False),
        ("dcp_world_size", 1),
        ("use_fp4_cache", False),
        ("candidate_blocks", None),
    ):
        only(option, arguments[option], served)
    only("the prefill's shardq_gather_indices", step.prefill.shardq_gather_indices, None)
    cache = ks.IndexCache(kv_cache.unsqueeze(-2))
    layers[name] = dataclasses.replace(step, prefill=None)
    try:
        result = theirs(**arguments)
    finally:
        layers[name] = step
    for chunk in step.prefill.chunks:
        _select_chunk(chunk, q_quant, weights, cache, topk_indices_buffer[:, :topk_tokens])
    return result


_INDEXER_PARAMETERS = list(inspect.signature(_indexer).parameters)[1:]


def _unpadded_decode(
    self: Any,
    q: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    topk_indices: Tensor,
    kernel_metadata: Any,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """In place of the method that pads the heads to 64."""
    return flash_mla.flash_mla_with_kvcache(
        q,
        kv_c_and_k_pe_cache.view(torch.uint8).unsqueeze(-2),
        None,
        None,
        512,
        None,
        softmax_scale=self.softmax_scale,
        is_fp8_kvcache=True,
        indices=topk_indices,
        topk_length=topk_length,
    )


def _prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """vLLM never reads the largest logits."""
    return flash_mla.flash_mla_sparse_fwd(
        q, kv, indices, sm_scale, d_v, attn_sink, topk_length, out, return_max_logits=False
    )


_TOPK, _FLASHMLA = "vllm.model_executor.layers.indexer_topk:SparseIndexerTopk", "vllm.v1.attention.ops.flashmla"
_GRAPH_BREAK = "vllm.compilation.breakable_cudagraph:eager_break_during_capture"
HOOKS = [
    Hook("topk", f"{_TOPK}.forward", _topk_decode),
    Hook("topk", f"{_TOPK}.forward_prefill", _topk_prefill),
    Hook("indexer", "vllm.utils.deep_gemm:fp8_fp4_paged_mqa_logits", deep_gemm.fp8_fp4_paged_mqa_logits),
    Hook("indexer", f"{_INDEXER}:sparse_attn_indexer", _indexer, wraps=True, decorator=_GRAPH_BREAK),
    Hook("attention", f"{_FLASHMLA}:flash_mla_with_kvcache", flash_mla.flash_mla_with_kvcache),
    Hook("attention", f"{_FLASHMLA}:flash_mla_sparse_fwd", _prefill),
    Hook(
        "attention",
        "vllm.v1.attention.backends.mla.flashmla_sparse:FlashMLASparseImpl._fp8_flash_mla_kernel",
        _unpadded_decode,
    ),
]
