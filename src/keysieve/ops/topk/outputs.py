"""The output and hint arguments that `topk` and `select_tokens` share."""

import torch
from torch import Tensor

from keysieve.batch.host import Batch
from keysieve.ops.topk.hints import HintBuffer, unpack_hints, unpack_ragged
from keysieve.results import Selection
from keysieve.runtime import checks
from keysieve.runtime.signature import Arguments, Array, Group, Leaf, Option

_OUTPUT = Array("rows _", optional=True, written=True)
PARAMETERS: dict[str, Leaf | Group] = {
    "hint": Array("hint_rows _", optional=True, may_alias=True),
    "hint_shifts": Array("rows", optional=True),
    "hint_shift": Option(int),
    "out": Group(Selection, {"positions": _OUTPUT, "slots": _OUTPUT, "scores": _OUTPUT}),
}


def complete(
    name: str,
    like: Tensor,
    axes: tuple[str, ...],
    score_dtype: torch.dtype | None,
    k: int,
    paged: bool,
    hint: Tensor | HintBuffer | None,
    hint_shift: int | Tensor,
    return_scores: bool,
    out: Selection | None,
    ragged: Batch | None = None,
) -> tuple[Tensor | None, Tensor | None, int, Selection]:
    """`PARAMETERS` from a caller's arguments, allocating what `out` does not give.

    The results have the rows of `like`, the argument `name`, and its dtype unless `score_dtype` is given.
    """
    if type(out) is Selection and hint is None and return_scores is False and type(hint_shift) is int:
        return None, None, hint_shift, out  # an engine's call, kept short
    positions = None
    if return_scores is not False:
        checks.flag("return_scores", return_scores)
    if out is not None:
        checks.instance("out", out, Selection)
        if return_scores and out.scores is None:
            raise ValueError("return_scores is set but out.scores is None; with out, only its buffers are written")
    if isinstance(hint, HintBuffer):
        if out is not None and out.positions is not None:
            raise ValueError("out.positions is given with a HintBuffer; it takes None, as the positions go there")
        if isinstance(hint_shift, Tensor) or hint_shift:
            raise ValueError("hint_shift is given with a HintBuffer; it takes 0, as the buffer has its own shifts")
        rows = checks.shape_of(name, like, axes)[0]
        hint, hint_shift, positions = unpack_hints(hint, rows) if ragged is None else unpack_ragged(hint, ragged, rows)
        out = None if out is None else Selection(positions, out.slots, out.scores)
    if out is None:
        checks.integer("k", k, 0, limit=checks.MAX_K)
        rows = checks.shape_of(name, like, axes)[0]
        chosen = like.new_empty(rows, k, dtype=torch.int32) if positions is None else positions
        out = Selection(
            chosen,
            torch.empty_like(chosen) if paged else None,  # cheaper than naming a shape and a dtype
            like.new_empty(rows, k, dtype=score_dtype) if return_scores else None,
        )
    if type(hint_shift) is not int and isinstance(hint_shift, Tensor):  # the first test is far cheaper
        return hint, hint_shift, 0, out
    return hint, None, hint_shift, out


def check(args: Arguments, like: Tensor, dtype: torch.dtype) -> None:
    """Of `k` and `PARAMETERS`, for the rows of `like` and scores of `dtype`."""
    rows, device, k, hint, out = like.shape[0], like.device, args.k, args.hint, args.out
    checks.integer("k", k, 0, limit=checks.MAX_K)
    checks.optional_tensor("hint", hint, ("rows or requests", k), checks.INTEGERS, device)
    checks.optional_tensor("hint_shift", args.hint_shifts, (rows,), checks.INTEGERS, device)
    checks.integer("hint_shift", args.hint_shift, -checks.MAX_SLOTS, checks.MAX_SLOTS)
    checks.optional_tensor("out.positions", out.positions, (rows, k), (torch.int32,), device)
    checks.optional_tensor("out.slots", out.slots, (rows, k), (torch.int32,), device)
    checks.optional_tensor("out.scores", out.scores, (rows, k), (dtype,), device)
    if out.positions is None and out.slots is None and out.scores is None:
        raise ValueError("out holds no buffer; it takes at least one of positions, slots and scores")


def check_hint_rows(count: int, rows: int, requests: int | None) -> None:
    """`requests` is None without a page table."""
    if count != rows and count != requests and (count == 0 or rows % count):
        raise ValueError(f"hint has {count} rows; it takes one for each of the {rows} rows, or for each request")


def copy_into(out: Selection, result: Selection, rows: slice = slice(None)) -> None:
    for buffer, values in zip(out, result, strict=True):
        if buffer is not None and values is not None:
            buffer[rows] = values
