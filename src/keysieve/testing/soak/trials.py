"""A case's calls, their quiet results, and a tally on the device of how later results differ."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor

from keysieve.runtime.gpu import PORTABLE_VARIABLE
from keysieve.testing.soak.cases import Call

MODES = ("in a graph", "eagerly")
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _bits(call: Call) -> dict[str, Tensor]:
    """Of each result, as [rows, entries]."""
    results = {name: one for name, one in call().items() if one is not None}
    return {name: one.view(_WORDS[one.itemsize]).reshape(len(one), -1) for name, one in results.items()}


class Trial:
    """Its calls have one shape and different values, so what one leaves in the scratch is wrong for the next."""

    def __init__(self, name: str, calls: Sequence[Call], portable: bool = False) -> None:
        self.name, self._calls, self._portable = name + ", portable" * portable, calls, portable
        self.runs = dict.fromkeys(MODES, 0)

    @contextlib.contextmanager
    def _on_its_kernels(self) -> Iterator[None]:
        """The backward pass stays on this thread, where `observing` sees it."""
        setting = mock.patch.dict(os.environ, {PORTABLE_VARIABLE: "1"}) if self._portable else contextlib.nullcontext()
        with setting, torch.autograd.set_multithreading_enabled(False):
            yield

    def call(self) -> list[dict[str, Tensor]]:
        with self._on_its_kernels():
            return [_bits(call) for call in self._calls]

    def run_quietly(self) -> None:
        self._wanted = self.call()
        some = self._wanted[0]
        self._rows = {name: one.new_zeros(len(one), dtype=torch.int64) for name, one in some.items()}
        self._wrong = {mode: next(iter(self._rows.values())).new_zeros(()) for mode in MODES}

    def compare(self, mode: str) -> None:
        """Runs again, without waiting for the device."""
        with self._on_its_kernels():
            counts = []
            for call, wanted in zip(self._calls, self._wanted, strict=True):
                for name, got in _bits(call).items():
                    counts.append((got != wanted[name]).sum(1))
                    self._rows[name] += counts[-1]
        self._wrong[mode] += torch.cat(counts).any()

    def fault(self) -> str | None:
        """What has differed."""
        wrong = [f"{int(count):,} of {self.runs[mode]:,} runs {mode}" for mode, count in self._wrong.items() if count]
        if not wrong:
            return None
        places = []
        for name, counts in self._rows.items():
            if rows := counts.nonzero().flatten().tolist():
                some = ", ".join(map(str, rows[:6])) + f" and {len(rows) - 6:,} more" * (len(rows) > 6)
                places.append(f"{int(counts.sum()):,} entries of {name}, in rows {some}")
        return f"{self.name} differed in {' and '.join(wrong)}: {'; '.join(places)}"
