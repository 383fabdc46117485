"""FlashInfer's top-k and state merging. Our results are always deterministic and safe in a graph."""

import enum
import math
from typing import Any

import torch
from torch import Tensor

import keysieve as ks
from keysieve.compat._shared import check_offsets, drop_in, only, peers_topk
from keysieve.runtime import checks
from keysieve.runtime.overlap import check_outputs

__all__ = [
    "TopKTieBreak",
    "merge_state",
    "merge_states",
    "top_k",
    "top_k_page_table_transform",
    "top_k_ragged_transform",
]


class TopKTieBreak(enum.IntEnum):
    """Which of equal scores to take. `NONE` leaves it open, and gets `SMALL`. `LARGE` is refused."""

    NONE = 0
    SMALL = 1
    LARGE = 2


_TIE_BREAKS = (TopKTieBreak.NONE.value, TopKTieBreak.SMALL.value)


@drop_in({"scores": "input"})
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
    checks.flag("sorted", sorted)
    positions, _, values = ks.topk(input, k, return_scores=True)
    assert positions is not None
    assert values is not None
    if not sorted:
        return values, positions.long()
    order = values.nan_to_num(-math.inf, math.inf, -math.inf).argsort(dim=1, descending=True, stable=True)
    return values.gather(1, order), positions.long().gather(1, order)


@drop_in(
    {
        "scores": "input",
        "page_table": "src_page_table",
        "requests": "row_to_batch",
        "out.slots": "out",
        "out.positions": "out_raw_indices",
    }
)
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
    checks.integer("page_size", page_size, 1, limit=checks.MAX_SLOTS - 1)
    checks.tensor("src_page_table", src_page_table, ("requests", "pages"), checks.INTEGERS, input.device)
    if page_size > 1 and row_starts is not None and page_table_row_starts is None:
        raise ValueError("page_table_row_starts is None; with row_starts and a page_size above 1, it takes a tensor")
    out = input.new_empty(len(input), k, dtype=torch.int32) if out is None else out
    first_pages = row_starts if page_table_row_starts is None else page_table_row_starts
    if first_pages is None or not src_page_table.numel():
        paging: dict[str, Any] = {"page_table": src_page_table, "page_size": page_size, "requests": row_to_batch}
        ks.topk(input, k, lengths=lengths, out=ks.Selection(out_raw_indices, out), **paging)
        return out

    per_row = {"row_to_batch": row_to_batch, "row_starts": row_starts, "page_table_row_starts": page_table_row_starts}
    for name, values in per_row.items():
        checks.optional_tensor(name, values, (len(input),), checks.INTEGERS, input.device)
    checks.tensor("lengths", lengths, (len(input),), checks.INTEGERS, input.device)
    checks.tensor("out", out, (len(input), k), (torch.int32,), input.device)
    checks.optional_tensor("out_raw_indices", out_raw_indices, out.shape, (torch.int32,), input.device)
    inputs = {"input": input, "src_page_table": src_page_table, "lengths": lengths, **per_row}
    check_outputs({"out": out, "out_raw_indices": out_raw_indices}, inputs)
    positions = torch.empty_like(out) if out_raw_indices is None else out_raw_indices
    paging = {"page_table": src_page_table, "page_size": page_size, "requests": row_to_batch}
    ks.topk(input, k, lengths=lengths, starts=row_starts, out=ks.Selection(positions), **paging)  # clamps the lengths
    return out.copy_(_slots_from(first_pages, positions, src_page_table, row_to_batch, page_size))


def _slots_from(first_pages: Tensor, positions: Tensor, table: Tensor, lines: Tensor | None, page_size: int) -> Tensor:
    """A position whose page lies past the table's end has none."""
    requests, columns = table.shape
    lines = torch.arange(len(positions), device=table.device) if lines is None else lines.clamp(0, requests - 1)
    column = first_pages.long().clamp(0, columns)[:, None] + positions // page_size
    pages = table[lines[:, None], column.clamp(0, columns - 1)].long()
    has_slot = (positions >= 0) & (column < columns) & (pages >= 0) & (pages < checks.MAX_SLOTS // page_size)
    return torch.where(has_slot, pages * page_size + positions % page_size, -1)


@drop_in({"scores": "input", "starts": "row_starts"})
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
    check_offsets("offsets", offsets, "input", input)
    checks.integer("k", k, 0, limit=checks.MAX_K)
    out = offsets.new_empty(len(input), k)
    peers_topk(input, k, ks.Selection(out), lengths, row_starts, offsets=offsets)
    return out


@drop_in({"outs": "v"})
def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Merges `v` [rows, parts, heads, dim] by the base-2 `s` [rows, parts, heads]. The result's `s` is base 2 too."""
    checks.tensor("v", v, ("rows", "parts", "heads", "dim"), checks.FLOATS)
    checks.tensor("s", s, v.shape[:3], checks.FLOATS, v.device)
    out, lse = ks.merge_states(v.transpose(0, 1), s.transpose(0, 1).float(), base=2.0)
    return out, lse.div_(math.log(2))


@drop_in({})
def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """`merge_states` for two parts, each [rows, heads, dim] and [rows, heads]."""
    checks.tensor("v_a", v_a, ("rows", "heads", "dim"), checks.FLOATS)
    checks.tensor("v_b", v_b, v_a.shape, checks.FLOATS, v_a.device)
    checks.tensor("s_a", s_a, v_a.shape[:2], checks.FLOATS, v_a.device)
    checks.tensor("s_b", s_b, v_a.shape[:2], checks.FLOATS, v_a.device)
    return merge_states(torch.stack([v_a, v_b], 1), torch.stack([s_a, s_b], 1))
