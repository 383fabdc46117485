"""DeepGEMM's indexer scoring. Its builds and vLLM's wrappers name and order some arguments differently."""

import math

import torch
from torch import Tensor

from keysieve import Batch, IndexCache, index_scores, quantize_index_queries
from keysieve.compat._shared import drop_in, only, pair
from keysieve.formats.mxfp4_index import MXFP4_INDEX, to_e4m3
from keysieve.ops.indexer.span_scores import SPAN_SCORES
from keysieve.runtime import checks, device
from keysieve.runtime.shortcut import shortcut
from keysieve.runtime.sizes import ceil_div

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mqa_logits_metadata",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "set_num_sms",
]


Queries = Tensor | tuple[Tensor, Tensor | None]
_BY_TYPE = {bool: "clean_logits", torch.dtype: "logits_dtype"}
_PAGED_NAMES = {"block_table": "block_tables", "schedule_meta": "schedule_metadata", "max_context_len": "max_model_len"}
_BOUND_NAMES = {"cu_seq_len_k_start": "cu_seqlen_ks", "cu_seq_len_k_end": "cu_seqlen_ke"}


def get_num_sms() -> int:
    """The SMs of the current GPU that our kernels are planned for, or 1 without a GPU."""
    return max(1, device.current_multiprocessors() - device.free_sms)


def set_num_sms(num_sms: int) -> None:
    """`leave_sms_free` for the rest. 0 means all."""
    total = device.current_multiprocessors()
    checks.integer("num_sms", num_sms, 0, total)
    device.leave_sms_free(total - num_sms if num_sms else 0)


def get_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """An empty placeholder: nothing needs planning."""
    return checks.is_tensor("cu_seq_len_k_start", cu_seq_len_k_start).new_empty(0)


@drop_in({}, {"block_kv": "block_size"})
def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_size: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """An unwritten placeholder of the peer's shape: nothing needs planning."""
    only("indices", indices, None)
    checks.integer("num_sms", num_sms, 0, checks.MAX_KEYS)
    return checks.is_tensor("context_lens", context_lens).new_empty(num_sms + 1, 2, dtype=torch.int32)


@drop_in({"buffer": "kv_cache"}, unread={"indices": (None,)})
def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
) -> Tensor:
    """Scores `q` [B, n, heads, dim] into [B × n, max_context_len]. `context_lens` is [B], or [B, n] for each row."""
    logits = _paged_logits(q, kv_cache, weights, context_lens, block_table, max_context_len, clean_logits)
    if clean_logits:
        logits[:, block_table.shape[1] * kv_cache.shape[1] :] = -math.inf
    return logits


@shortcut()
def _paged_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    max_context_len: int,
    clean_logits: bool,
) -> Tensor:
    """Columns that the table does not reach are not written."""
    checks.tensor("q", q, ("B", "n", "heads", "dim"), (checks.FP8,))
    checks.tensor("block_table", block_table, (len(q), "blocks"), checks.INTEGERS, q.device)
    checks.integer("max_context_len", max_context_len, 0, limit=checks.MAX_KEYS)
    by_row = isinstance(context_lens, Tensor) and context_lens.dim() == 2
    checks.tensor("context_lens", context_lens, q.shape[: 1 + by_row], checks.INTEGERS, q.device)
    checks.flag("clean_logits", clean_logits)
    cache, rows, each = IndexCache(kv_cache), q.flatten(0, 1), q.shape[1]
    checks.on_device("kv_cache", kv_cache, q.device)
    table = block_table[:, : ceil_div(max_context_len, cache.page_size)]
    if each <= 1:
        batch = Batch(table, context_lens.new_zeros(len(q)) if by_row and not each else context_lens.flatten())
    elif by_row:
        batch = Batch(table, context_lens[:, -1], visible=context_lens.flatten())
    else:  # a length beyond max_context_len must not be clamped before the draft rows are counted back from it
        seen = context_lens[:, None] + torch.arange(1 - each, 1, dtype=context_lens.dtype, device=q.device)
        batch = Batch(table, context_lens, visible=seen.flatten())
    capacity = batch.capacity(cache.page_size)
    logits = torch.empty(
        len(rows), ceil_div(max(capacity, max_context_len), 256) * 256, device=q.device, dtype=torch.float32
    )
    index_scores(rows, weights, cache, batch, fill=clean_logits, out=logits[:, :capacity])
    return logits[:, :max_context_len]


@drop_in({}, {"ks": "cu_seq_len_k_start", "ke": "cu_seq_len_k_end"})
def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Scores each row's [start, end) of contiguous (keys, scales): at those columns, or with `max_seqlen_k` from 0."""
    keys, scales = pair("kv", kv, "(keys, scales)")
    return _span_logits(q, keys, scales, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k)


@shortcut()
def _span_logits(
    q: Tensor,
    keys: Tensor,
    scales: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    clean_logits: bool,
    max_seqlen_k: int,
) -> Tensor:
    checks.tensor("q", q, ("rows", "heads", "dim"), (checks.FP8, *checks.HALVES))
    checks.flag("clean_logits", clean_logits)
    checks.tensor("kv's keys", keys, ("keys", q.shape[2]), (checks.FP8,), q.device)
    checks.tensor("kv's scales", scales, (len(keys),), (torch.float32,), keys.device)
    for name, bounds in (("cu_seq_len_k_start", starts), ("cu_seq_len_k_end", ends)):
        checks.tensor(name, bounds, (len(q),), checks.INTEGERS, keys.device)
    checks.tensor("weights", weights, q.shape[:2], checks.FLOATS, q.device)
    checks.integer("max_seqlen_k", max_seqlen_k, 0, limit=checks.MAX_KEYS)
    if not len(keys):
        return q.new_full((len(q), max_seqlen_k), -math.inf, dtype=torch.float32)
    if q.dtype != checks.FP8:
        q, weights = quantize_index_queries(q, weights)
    logits = q.new_empty(len(q), max_seqlen_k or len(keys), dtype=torch.float32)
    SPAN_SCORES.run(q, weights, keys, scales, starts, ends, max_seqlen_k > 0, clean_logits, logits)
    return logits


def _widened(name: str, values: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """MXFP4 [..., 64] and its four exponents in an int32 [...], as e4m3 and an fp32 scale."""
    axes = ("any",) * (checks.is_tensor(name, values).dim() - 1)
    checks.tensor(f"{name}, with MX scales,", values, (*axes, MXFP4_INDEX.layout.record), (torch.uint8, torch.int8))
    checks.tensor(f"{name}'s scale", exponents, values.shape[:-1], (torch.int32,), values.device)
    return to_e4m3(values.view(torch.uint8), exponents[..., None].contiguous().view(torch.uint8))


def _queries(q: Queries, weights: Tensor, logits_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values, exponents = (q, None) if isinstance(q, Tensor) else pair("q", q, "(values, scales or None)")
    if logits_dtype is not torch.float32:
        only("logits_dtype", logits_dtype, torch.float32)
    if exponents is None:
        return checks.is_tensor("q", values), weights
    if checks.is_tensor("q", values).dtype == checks.FP8:
        only("q's scale, beside e4m3 values,", exponents, None)
    codes, scales = _widened("q", values, exponents)
    checks.shape_of("q", codes, ("B", "n", "heads", "dim") if codes.dim() == 4 else ("rows", "heads", "dim"))
    scales = scales.flatten(0, -2)
    checks.tensor("weights", weights, scales.shape, checks.FLOATS, codes.device)
    return codes, weights * scales


@drop_in(_PAGED_NAMES, _PAGED_NAMES, by_type=_BY_TYPE | {object: "indices"})
def fp8_fp4_paged_mqa_logits(
    q: Queries,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor | None,
    max_model_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
    clean_logits: bool = False,
) -> Tensor:
    """`fp8_paged_mqa_logits` with `q` as e4m3, alone or beside None; or as MXFP4 and its scales."""
    only("indices", indices, None)
    values, weights = _queries(q, weights, logits_dtype)
    return fp8_paged_mqa_logits(
        values, kv_cache, weights, context_lens, block_tables, None, max_model_len, clean_logits
    )


@drop_in(_BOUND_NAMES, _BOUND_NAMES, by_type=_BY_TYPE | {int: "max_seqlen_k", object: "schedule_meta"})
def fp8_fp4_mqa_logits(
    q: Queries,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
    clean_logits: bool | None = None,
) -> Tensor:
    """`fp8_mqa_logits` with `q` as e4m3, alone or beside None; or with `q` and `kv` as MXFP4 and its scales.

    By default the logits are cleaned only without `max_seqlen_k`.
    """
    if type(max_seqlen_k) is not int or max_seqlen_k < 0:
        checks.integer("max_seqlen_k", max_seqlen_k, 0)
    values, weights = _queries(q, weights, logits_dtype)
    if not isinstance(q, Tensor) and q[1] is not None:
        kv = _widened("kv", *pair("kv", kv, "(keys, scales)"))
    clean = not max_seqlen_k if clean_logits is None else clean_logits
    return fp8_mqa_logits(values, kv, weights, cu_seqlen_ks, cu_seqlen_ke, clean, max_seqlen_k)
