"""What our replacements share during one forward pass of the model."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from keysieve import Batch
from keysieve.integrations.engines.plugin import EnginesTurn

Made = TypeVar("Made")
Part = tuple[slice, Batch]  # some rows, and the keys that they see


class Selected(NamedTuple):
    """An indexer's slots, row for row beside the positions in the engine's buffer."""

    indexer: str
    table: Tensor
    page_size: int
    slots: Tensor


class Step:
    """It lives in the engine's forward context, so it ends with the pass, and micro-batches do not share one."""

    def __init__(self) -> None:
        self.selected: Selected | None = None
        self.group: object = None  # the layers that share `group_slots`
        self.group_slots: dict[Hashable, Tensor] = {}
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """For what all layers derive from the same metadata."""
        if key not in self._made:
            self._made[key] = make()
        made: Made = self._made[key]
        return made

    def slots_from(self, indexer: Any, table: Tensor, page_size: int) -> Tensor | None:
        """The slots that this indexer has just selected, if they also address a cache with these pages."""
        found = self.selected
        if found is None or indexer is None or found.indexer != indexer.k_cache.prefix:
            return None
        return found.slots if (found.table.data_ptr(), found.page_size) == (table.data_ptr(), page_size) else None


def current() -> tuple[Any, Step]:
    """The engine's forward context, and our part of it."""
    from vllm.forward_context import get_forward_context

    context = get_forward_context()
    if "keysieve" not in context.additional_kwargs:
        context.additional_kwargs["keysieve"] = Step()
    return context, context.additional_kwargs["keysieve"]


def leave_if_profiling(context: Any, like: Tensor, scratch_bytes: int = 0) -> None:
    """A pass without metadata measures memory, so it must see our scratch. The engine then reserves its own."""
    if not isinstance(context.attn_metadata, dict):
        like.new_empty(scratch_bytes, dtype=torch.uint8)
        raise EnginesTurn
