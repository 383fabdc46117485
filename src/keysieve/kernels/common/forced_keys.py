"""Selecting with `first` and `local` keys, for either back end's token scorer."""

from collections.abc import Iterable

import torch

from keysieve.kernels.common.token_scoring import Scorer
from keysieve.kernels.common.token_selection import FromMatrix
from keysieve.kernels.portable.forced_keys import force_keys_kernel, restore_scores_kernel
from keysieve.kernels.topk.launch import Selector
from keysieve.runtime.backends import Call
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import COUNT, STEP, Value
from keysieve.runtime.triton_kernels import triton_launch

_KEYS_AT_ONCE = 256


def forcing_bytes(first: int) -> int:
    """A row's first scores, and how many of its keys are ranked."""
    return 4 * (first + 1)


class Forcing(FromMatrix):
    """It takes no hint, whose width would not be top-k's."""

    def __init__(self, scorer: type[Scorer], call: Call) -> None:
        super().__init__(scorer, call)
        rows, ranked = self._selector.rows, self._scratch.take(torch.int32, STEP)
        self._selector = Selector(call, rows._replace(k=call.k - call.local, lengths=ranked, hint=None))
        restores = call.first and rows.out[2] is not None
        first_scores = self._scratch.take(torch.float32, STEP, call.first) if restores else None
        first = Value(str(call.first))
        shared = {"first_scores": first_scores, "selected_scores": rows.out[2], "first": first, "WIDTH": _KEYS_AT_ONCE}
        arguments = {name: getattr(rows, name) for name in ("scores", "lengths", "requests", "table")}
        arguments |= {"ranked": ranked, "positions": rows.out[0], "slots": rows.out[1], "PAGE_SIZE": rows.page_size}
        arguments |= {"k": Value(str(call.k)), "local": Value(str(call.local))}
        grid = (COUNT, ceil_div(max(call.first, call.local), _KEYS_AT_ONCE))
        self._force = triton_launch(call, "force", force_keys_kernel, grid, arguments | shared)
        self._restore = [triton_launch(call, "restore", restore_scores_kernel, grid, shared)] if restores else []

    def more_scratch(self, capacity: int) -> tuple[int, dict[str, int]]:
        return forcing_bytes(self._call.first), {}

    def select(self, hint_rows: int, rows: int, capacity: int, **values: int) -> list[Step]:
        force, *restore = ((one.bind(**values), one, None) for one in (self._force, *self._restore))
        ranks = self._selector.rows.k > 0
        return [force, *(super().select(hint_rows, rows, capacity, **values) if ranks else ()), *restore]

    def variants(self) -> Iterable[Launch]:
        return [*super().variants(), self._force, *self._restore]
