"""Keeping what each layer selected."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor


class Selections(Mapping[int, Tensor]):
    """From a layer's index to its selections, [sequences, tokens, ...], joined over consecutive calls."""

    def __init__(self) -> None:
        self._runs: dict[int, list[tuple[int, Tensor]]] = {}

    def add(self, layer: int, start: int, chosen: Tensor) -> None:
        """Replaces whatever was recorded from token `start` on, such as rejected drafts or an earlier prompt."""
        runs = self._runs.setdefault(layer, [])
        while runs and runs[-1][0] >= start:
            runs.pop()
        if runs:
            first, last = runs[-1]
            runs[-1] = (first, last[:, : start - first])
            if first + last.shape[1] < start or len(last) != len(chosen):
                runs.clear()
        runs.append((start, chosen))

    def __getitem__(self, layer: int) -> Tensor:
        return torch.cat([chosen for _, chosen in self._runs[layer]], 1)

    def __iter__(self) -> Iterator[int]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)
