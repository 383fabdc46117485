"""Carrying one decode step's selection to the next."""

from typing import cast

import torch
from torch import Tensor

from keysieve.batch.host import Batch
from keysieve.batch.rows import owners
from keysieve.runtime import checks


class HintBuffer:
    """One layer's last selection. Pass it as `hint`, and the call reads it and then writes its positions into it.

    That needs no extra launch, so each replay of a CUDA graph feeds the next. A hint never changes a result,
    so a request that is new in its batch slot needs no reset. A call may use fewer requests than the buffer holds.

    `select_tokens` also takes it with a ragged batch, of any number of rows. A few small launches then keep each
    request's last row. The positions go to the buffer if they fit.

    Args:
        requests: the largest batch.
        k: the selection's width.
        draft_width: the rows of each request. They all take the hint from its last row.
        shift: move draft row j's hint j + 1 positions on, which suits scores that depend on relative position.
            Turn it off for compressed keys.
    """

    def __init__(
        self,
        requests: int,
        k: int,
        *,
        draft_width: int = 1,
        shift: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        checks.sizes(requests=requests, draft_width=draft_width)
        checks.integer("k", k, 1, limit=checks.MAX_K)
        checks.flag("shift", shift)
        checks.new_device(device)
        rows = int(requests) * int(draft_width)
        checks.integer("requests × draft_width", rows, 1, limit=checks.MAX_SLOTS)
        self.draft_width = draft_width
        self.positions = torch.full((rows, k), -1, dtype=torch.int32, device=device)
        self._shifts = (torch.arange(rows, dtype=torch.int32, device=device) % draft_width + 1) * bool(shift)
        self._shift, self._last_rows = bool(shift), self.positions[:requests].clone()


def unpack_hints(hints: HintBuffer, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """For a call with `rows` rows: its hint, its shifts and where its positions go."""
    width, held = hints.draft_width, hints.positions.shape[0]
    if rows > held or rows % width:
        raise ValueError(f"hint is a HintBuffer for up to {held} rows in groups of {width}; the call has {rows}")
    positions = hints.positions[:rows]
    return positions[width - 1 :: width], hints._shifts[:rows], positions


def unpack_ragged(hints: HintBuffer, batch: Batch, rows: int) -> tuple[Tensor, Tensor | int, Tensor]:
    """The same for a checked batch with `query_starts`, and with a row of the hint for each request."""
    starts, last_rows = cast(Tensor, batch.query_starts), hints._last_rows
    if batch.requests > len(last_rows) and rows > len(hints.positions):
        raise ValueError(f"hint is a HintBuffer for up to {len(last_rows)} requests; the batch has {batch.requests}")
    checks.on_device("hint", last_rows, starts.device)
    shifts: Tensor | int = int(hints._shift)
    if shifts and hints.draft_width > 1 and batch.requests:
        request, _, _ = owners(starts, batch.requests, rows, starts.device)
        shifts = (torch.arange(1, rows + 1, device=starts.device) - starts[request]).int()
    fits = rows <= len(hints.positions)
    positions = hints.positions[:rows] if fits else last_rows.new_empty(rows, last_rows.shape[1])
    return last_rows[: batch.requests] if 0 < batch.requests <= len(last_rows) else positions, shifts, positions


def keep_last_rows(hints: HintBuffer, batch: Batch, positions: Tensor) -> None:
    ends = cast(Tensor, batch.query_starts)[1 : len(hints._last_rows) + 1]
    if len(positions):
        hints._last_rows[: len(ends)] = positions[(ends - 1).clamp(0, len(positions) - 1)]
