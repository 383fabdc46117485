"""The functions that Megatron's `dsa_kernels` looks up by name. One that returns None leaves its work to Megatron.

They name every argument that Megatron 0.21 passes, so that a call with any other is declined. Those that they do not
read tune other kernels, or describe context parallelism, of which a row's `ends` already say all.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from keysieve.caches.latent import VALUE_DIM, LatentCache
from keysieve.errors import Unsupported, UnsupportedValue
from keysieve.integrations.megatron.indexer import Indexer
from keysieve.integrations.megatron.rows import as_pages, as_rows, as_slots
from keysieve.ops.attention.api import sparse_attention
from keysieve.results import AttentionState

Result = TypeVar("Result")
OPTIONS: dict[str, Any] = {"batch_invariant": False}

_LAYOUT = {"use_local_indexer_varlen", "single_packed_thd_sequence", "cp_size", "block_size", "config"}
_LAYOUT |= {"local_packed_cp_rank", "local_packed_cp_query_start", "varlen_is_plain_causal", "attn_mask_type"}


@functools.cache
def report(what: str, reason: str) -> None:
    logging.getLogger("keysieve").warning("keysieve leaves %s to Megatron: %s", what, reason)


def _hook(what: str, *unread: str) -> Callable[[Callable[..., Result]], Callable[..., Result | None]]:
    def decorate(function: Callable[..., Result]) -> Callable[..., Result | None]:
        signature, ignored = inspect.signature(function), _LAYOUT.union(unread)

        @functools.wraps(function)
        def hook(*arguments: Any, **keywords: Any) -> Result | None:
            keywords = {name: value for name, value in keywords.items() if name not in ignored}
            try:
                signature.bind(*arguments, **keywords)
            except TypeError as error:
                report(what, f"this release of Megatron calls {function.__name__} otherwise ({error})")
                return None
            try:
                return function(*arguments, **keywords)
            except Unsupported as error:
                report(what, str(error))
                return None

        return hook

    return decorate


def _latents(query: Tensor, key: Tensor, value_dim: int) -> LatentCache:
    if key.shape[2] != 1 or value_dim != VALUE_DIM:
        got = f"keys have {key.shape[2]} heads, and values {value_dim} dims"
        raise UnsupportedValue(f"{got}; it takes absorbed latents with a kv_lora_rank of {VALUE_DIM}")
    if query.dtype != key.dtype:
        raise UnsupportedValue(f"queries are {query.dtype} and keys {key.dtype}; it takes one dtype")
    return LatentCache(as_pages(key, 1))


def _attend(query: Tensor, cache: LatentCache, positions: Tensor, scale: float) -> AttentionState:
    """As [rows, batch, heads, ...]."""
    lines, slots = query.shape[1], as_slots(positions, len(cache.buffer) // query.shape[1])
    state = sparse_attention(as_rows(query), cache, slots, scale=scale, **OPTIONS)
    return AttentionState(*(one.unflatten(0, (lines, -1)).transpose(0, 1) for one in state))


@_hook("the selection", "starts", "local_packed_cp_query_len")
def run_fused_qk_topk(
    q: Tensor, k: Tensor, weights: Tensor, index_topk: int, ends: Tensor, use_relu: bool, packed_seq_params: Any
) -> tuple[Tensor, None]:
    return Indexer(q, weights, k, use_relu, ends, packed_seq_params).select(index_topk), None


@_hook("the selection and its loss", "starts", "local_packed_cp_query_len")
def run_fused_qk_topk_with_loss(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    index_topk: int,
    ends: Tensor,
    query: Tensor,
    key: Tensor,
    softmax_scale: float,
    loss_coeff: float,
    pg_collection: Any,
    query_valid_rows: Tensor | None,
    calculate_per_token_loss: bool,
    use_relu: bool,
    packed_seq_params: Any,
) -> tuple[Tensor, None, Tensor]:
    _latents(query, key, VALUE_DIM)
    indexer = Indexer(q, weights, k, use_relu, ends, packed_seq_params, pg_collection.tp)
    positions = indexer.select(index_topk)
    loss = indexer.loss(query, key, softmax_scale, query_valid_rows, per_token=calculate_per_token_loss, sparse=True)
    return positions, None, loss_coeff * loss


@_hook("attention")
def run_fused_absorbed_sparse_attention(
    query: Tensor, key: Tensor, topk_indices: Tensor, softmax_scale: float, v_channels: int, topk_length: Tensor | None
) -> Tensor:
    if topk_length is not None:
        raise UnsupportedValue("topk_length is given; it takes selections that are padded with -1")
    return _attend(query, _latents(query, key, v_channels), topk_indices, softmax_scale).out


@_hook("joining the layer's steps", "value", "varlen_starts")
def run_fused_dsa_attention(
    query: Tensor,
    key: Tensor,
    up_v_weight: Tensor | None,
    q_indexer: Tensor,
    k_indexer: Tensor,
    indexer_weights: Tensor,
    indexer_topk: int,
    softmax_scale: float,
    loss_coeff: float,
    sparse_loss: bool,
    calculate_per_token_loss: bool,
    absorbed_mla: bool,
    packed_seq_params: Any,
    varlen_ends: Tensor | None,
    key_positions: Tensor | None,
    query_valid_rows: Tensor | None,
    use_relu: bool,
    local_packed_cp_query_len: int,
    pg_collection: Any,
) -> tuple[Tensor, Tensor | None]:
    """All three, so that the loss has attention's `lse`. Only this hook is offered the loss over all keys."""
    if not absorbed_mla or up_v_weight is None:
        raise UnsupportedValue("the layer's attention is not absorbed; it takes AbsorbedMLASelfAttention")
    if varlen_ends is None or key_positions is not None:
        raise UnsupportedValue("the mask is an explicit one; it takes attn_mask_type=causal")
    cache = _latents(query, key, up_v_weight.shape[2])
    group = pg_collection.tp if local_packed_cp_query_len == len(query) else None  # or each rank has rows of its own
    indexer = Indexer(q_indexer, indexer_weights, k_indexer, use_relu, varlen_ends, packed_seq_params, group)
    (out, lse), loss = _attend(query, cache, indexer.select(indexer_topk), softmax_scale), None
    if loss_coeff > 0:
        options = {"per_token": calculate_per_token_loss, "sparse": sparse_loss}
        loss = loss_coeff * indexer.loss(query, key, softmax_scale, query_valid_rows, lse=lse, **options)
    return torch.einsum("sbhc,hdc->sbhd", out, up_v_weight).flatten(2).contiguous(), loss
