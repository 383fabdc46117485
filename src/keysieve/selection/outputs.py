"""The output and hint arguments that `topk` and `select_tokens` share."""

from typing import NamedTuple

import torch
from torch import Tensor

from keysieve import checks
from keysieve.results import Selection
from keysieve.selection.hints import HintBuffer, unpack_hints


class Prepared(NamedTuple):
    """In the order that the operators take them."""

    hint: Tensor | None
    hint_shifts: Tensor | None
    hint_shift: int
    positions: Tensor | None
    slots: Tensor | None
    scores: Tensor | None

    @property
    def selection(self) -> Selection:
        return Selection(self.positions, self.slots, self.scores)


def _check_out(out: Selection, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> None:
    checks.instance("out", out, Selection)
    checks.optional_tensor("out.positions", out.positions, shape, (torch.int32,), device)
    checks.optional_tensor("out.slots", out.slots, shape, (torch.int32,), device)
    checks.optional_tensor("out.scores", out.scores, shape, (dtype,), device)
    if out.positions is None and out.slots is None and out.scores is None:
        raise ValueError("out holds no buffer; it takes at least one of positions, slots and scores")


def prepare(
    rows: int,
    k: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    requests: int | None,
    hint: Tensor | HintBuffer | None,
    hint_shift: int | Tensor,
    return_scores: bool,
    out: Selection | None,
) -> Prepared:
    """Checks these arguments and allocates what `out` does not give. `requests` is None without a page table."""
    checks.integer("k", k, 0, checks.MAX_K)
    if out is not None:
        _check_out(out, (rows, k), dtype, device)
        if out.slots is not None and requests is None:
            raise ValueError("out.slots is given without a page_table; slots take one")
        if return_scores and out.scores is None:
            raise ValueError("return_scores is set but out.scores is None; with out, only its buffers are written")

    positions = None if out is None else out.positions
    if isinstance(hint, HintBuffer):
        if positions is not None:
            raise ValueError("out.positions is given with a HintBuffer; it takes None, as the positions go there")
        if isinstance(hint_shift, Tensor) or hint_shift:
            raise ValueError("hint_shift is given with a HintBuffer; it takes 0, as the buffer has its own shifts")
        hint, hint_shift, positions = unpack_hints(hint, rows)
        checks.tensor("hint", hint, ("requests", k), checks.INTEGERS, device)
    elif hint is not None:
        checks.tensor("hint", hint, ("rows or requests", k), checks.INTEGERS, device)
        lines = hint.shape[0]
        if lines != rows and lines != requests and (lines == 0 or rows % lines):
            raise ValueError(f"hint has {lines} lines; it takes one for each of the {rows} rows, or for each request")

    if isinstance(hint_shift, Tensor):
        checks.tensor("hint_shift", hint_shift, (rows,), checks.INTEGERS, device)
        shifts, shift = hint_shift, 0
    else:
        checks.integer("hint_shift", hint_shift, -checks.MAX_SLOTS, checks.MAX_SLOTS)
        shifts, shift = None, hint_shift

    if out is not None:
        return Prepared(hint, shifts, shift, positions, out.slots, out.scores)
    if positions is None:
        positions = torch.empty(rows, k, dtype=torch.int32, device=device)
    slots = None if requests is None else torch.empty(rows, k, dtype=torch.int32, device=device)
    scores = torch.empty(rows, k, dtype=dtype, device=device) if return_scores else None
    return Prepared(hint, shifts, shift, positions, slots, scores)


def rows_of(out: Selection, part: slice) -> Selection:
    return Selection(*(None if buffer is None else buffer[part] for buffer in out))


def check_separate(out: Selection, inputs: dict[str, Tensor | None]) -> None:
    checks.separate({"out.positions": out.positions, "out.slots": out.slots, "out.scores": out.scores}, inputs)
