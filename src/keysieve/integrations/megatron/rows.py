"""Megatron's tensors, which are [tokens, batch, ...], as keysieve's rows, caches and `Batch`."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from keysieve.batch.host import Batch
from keysieve.errors import UnsupportedValue

_PAGE_SIZE = 64


def as_rows(x: Tensor) -> Tensor:
    """One line of the batch after another."""
    return x.transpose(0, 1).flatten(0, 1)


def as_pages(keys: Tensor, page_size: int) -> Tensor:
    """From [keys, batch, dim], with or without an axis of one head."""
    return as_rows(keys).reshape(-1, page_size, keys.shape[-1])


def as_slots(positions: Tensor, keys: int) -> Tensor:
    """From [batch, rows, k], where -1 is padding."""
    if len(positions) > 1:
        positions = (positions + _first_slots(positions, keys)).where(positions >= 0, -1)
    return positions.flatten(0, 1)


def _first_slots(like: Tensor, keys: int) -> Tensor:
    return keys * torch.arange(len(like), dtype=like.dtype, device=like.device)[:, None, None]


@dataclasses.dataclass(frozen=True)
class Causal:
    """In each of `lines`, row r sees the `keys` of its sequence before `ends[r]`. `packing` is a `PackedSeqParams`."""

    lines: int
    keys: int
    ends: Tensor
    packing: Any

    @property
    def _is_packed(self) -> bool:
        return self.packing is not None and self.packing.qkv_format == "thd"

    @property
    def page_size(self) -> int:
        return 1 if self._is_packed or self.keys % _PAGE_SIZE else _PAGE_SIZE

    @functools.cached_property
    def batch(self) -> Batch:
        """Nothing waits for the device. The tokens after a pack's last sequence are one more, as in Megatron."""
        device, seen = self.ends.device, self.ends.clamp(max=self.keys).int()
        if not self._is_packed:
            table = torch.arange(self.lines * self.keys // self.page_size, dtype=torch.int32, device=device)
            lengths = seen.new_full((self.lines,), self.keys)
            return Batch(table.view(self.lines, -1), lengths, visible=seen.repeat(self.lines))
        if self.lines != 1:
            raise UnsupportedValue(f"packed sequences come in {self.lines} lines; keysieve takes one")
        from megatron.core.transformer.experimental_attention_variant.dsa_layout import get_packed_qk_cu_seqlens

        bounds = get_packed_qk_cu_seqlens(self.packing)[0].to(device).clamp(max=self.keys)
        return Batch.packed(torch.nn.functional.pad(bounds, (0, 1), value=self.keys), self.keys, queries=seen - 1)

    def positions_of(self, slots: Tensor) -> Tensor:
        """The reverse of `as_slots`."""
        slots = slots.unflatten(0, (self.lines, -1))
        return slots if self.lines == 1 else (slots - _first_slots(slots, self.keys)).clamp_(min=-1)
