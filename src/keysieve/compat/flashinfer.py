"""FlashInfer's top-k and state merging. Our results are always deterministic and safe in a graph."""

import functools
import math

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat._shared import check_offsets, offset_positions, only
from keysieve.runtime import checks

__all__ = ["merge_state", "merge_states", "top_k", "top_k_page_table_transform", "top_k_ragged_transform"]

_TIE_BREAKS = (0, 1)  # any order, and the smaller index


def top_k(
    input: Tensor,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
) -> tuple[Tensor, Tensor]:
    """Values and int64 indices: by ascending index, or if `sorted` by descending value."""
    only("tie_break", tie_break, *_TIE_BREAKS)
    positions, _, values = ks.topk(input, k, return_scores=True)
    assert positions is not None
    assert values is not None
    if not sorted:
        return values, positions.long()
    order = values.nan_to_num(-math.inf, math.inf, -math.inf).argsort(dim=1, descending=True, stable=True)
    return values.gather(1, order), positions.long().gather(1, order)


def top_k_page_table_transform(
    input: Tensor,
    src_page_table: Tensor,
    lengths: Tensor,
    k: int,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
    page_table_row_starts: Tensor | None = None,
    *,
    page_size: int = 1,
    out: Tensor | None = None,
    out_raw_indices: Tensor | None = None,
) -> Tensor:
    """The slots of each row's best, then -1. A row's pages start at `page_table_row_starts`, or else `row_starts`."""
    only("tie_break", tie_break, *_TIE_BREAKS)
    checks.tensor("input", input, ("rows", "width"), checks.FLOATS)
    checks.integer("k", k, 0, limit=checks.MAX_K)
    checks.integer("page_size", page_size, 1)
    if page_size > 1 and row_starts is not None and page_table_row_starts is None:
        raise ValueError("page_table_row_starts is None; with row_starts and a page_size above 1, it takes a tensor")
    out = input.new_empty(len(input), k, dtype=torch.int32) if out is None else out
    first_pages = row_starts if page_table_row_starts is None else page_table_row_starts
    if first_pages is None:
        paging = functools.partial(ks.topk, page_table=src_page_table, page_size=page_size, requests=row_to_batch)
        paging(input, k, lengths=lengths, out=ks.Selection(out_raw_indices, out))
        return out

    checks.tensor("src_page_table", src_page_table, ("requests", "pages"), checks.INTEGERS, input.device)
    checks.tensor("out", out, (len(input), k), (torch.int32,), input.device)
    for name, values in (("page_table_row_starts", first_pages), ("row_to_batch", row_to_batch)):
        checks.optional_tensor(name, values, (len(input),), checks.INTEGERS, input.device)
    positions = torch.empty_like(out) if out_raw_indices is None else out_raw_indices
    ks.topk(input, k, lengths=lengths, starts=row_starts, out=ks.Selection(positions))
    lines = torch.arange(len(input), device=input.device) if row_to_batch is None else row_to_batch
    columns = (first_pages[:, None] + positions // page_size).clamp(0, src_page_table.shape[1] - 1)
    pages = src_page_table[lines.clamp(0, len(src_page_table) - 1)[:, None], columns]
    return out.copy_(torch.where(positions >= 0, pages * page_size + positions % page_size, -1))


def top_k_ragged_transform(
    input: Tensor,
    offsets: Tensor,
    lengths: Tensor,
    k: int,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
) -> Tensor:
    """The positions of each row's best plus its offset, then -1."""
    only("tie_break", tie_break, *_TIE_BREAKS)
    check_offsets("offsets", offsets, input)
    positions = ks.topk(input, k, lengths=lengths, starts=row_starts).positions
    assert positions is not None
    return offset_positions(positions, offsets)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Merges `v` [rows, parts, heads, dim] by the base-2 `s` [rows, parts, heads]. The result's `s` is base 2 too."""
    checks.tensor("v", v, ("rows", "parts", "heads", "dim"), checks.FLOATS)
    checks.tensor("s", s, v.shape[:3], checks.FLOATS, v.device)
    out, lse = ks.merge_states(v.transpose(0, 1), s.transpose(0, 1).float(), base=2.0)
    return out, lse.div_(math.log(2))


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """`merge_states` for two parts, each [rows, heads, dim] and [rows, heads]."""
    return merge_states(torch.stack([v_a, v_b], 1), torch.stack([s_a, s_b], 1))
