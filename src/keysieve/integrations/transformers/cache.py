"""One layer's keys, as a layer of a transformers `DynamicCache`. Padding is not stored."""

import functools
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from keysieve.batch import Batch
from keysieve.integrations.transformers.selections import Stamp
from keysieve.runtime import checks
from keysieve.runtime.sizes import ceil_div

PAGE_SIZE = 64


class Format(NamedTuple):
    """What a cache was filled by."""

    model: str
    dtype: torch.dtype
    fp8: bool


class Pages:
    """A view of `memory` [sequences, pages, page_size, ...], in which each sequence has its own run of pages."""

    def __init__(self, memory: Tensor, dtype: torch.dtype) -> None:
        self.memory, self.buffer = memory, memory.flatten(0, 1).view(dtype)

    @functools.cached_property
    def table(self) -> Tensor:
        return torch.arange(len(self.buffer), dtype=torch.int32, device=self.buffer.device).view(len(self.memory), -1)

    def slots(self, positions: Tensor) -> Tensor:
        """From [sequences, tokens, ...] to [rows, ...]. A position of -1 stays -1."""
        first = self.table[:, 0].view(-1, *[1] * (positions.dim() - 1)) * self.memory.shape[2]
        return torch.where(positions < 0, -1, first + positions).flatten(0, 1)

    def batch(self, seen: Tensor) -> Batch:
        """Rows that see the first `seen` [sequences, tokens] keys."""
        return Batch(self.table, seen[:, -1], visible=seen.flatten())


class PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    """`tensors` all have a leading axis of sequences. `mask` [sequences, tokens so far] is False for padding."""

    is_sliding = False
    supports_early_init = False

    def __init__(self, filled_by: Format, is_croppable: bool) -> None:
        super().__init__()
        self.filled_by, self.is_croppable = filled_by, is_croppable
        self.reset()

    def reset(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.mask: Tensor | None = None
        self.stamp: Stamp | None = None
        self.is_initialized = self.is_updating = False

    def pages(
        self, name: str, like: Tensor, keys: int, token: tuple[int, ...], dtype: torch.dtype, page_size: int = PAGE_SIZE
    ) -> Pages:
        """Room for at least `keys` entries of shape `token` in each sequence of `like`. It grows by an eighth."""
        old, needed = self.tensors.get(name), max(1, ceil_div(keys, page_size))
        if old is None or old.shape[1] < needed or (old.is_inference() and not torch.is_inference_mode_enabled()):
            pages = max(min(needed + needed // 8, checks.MAX_KEYS // page_size), 0 if old is None else old.shape[1])
            stored = torch.uint8 if dtype == checks.FP8 else dtype  # torch cannot index e4m3 everywhere
            self.tensors[name] = like.new_zeros((len(like), pages, page_size, *token), dtype=stored)
            if old is not None:
                self.tensors[name][:, : old.shape[1]] = old
        return Pages(self.tensors[name], dtype)

    def get_seq_length(self) -> int:
        return 0 if self.mask is None else self.mask.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def batch_select_indices(self, indices: Tensor) -> None:
        def pick(tensor: Tensor) -> Tensor:
            return tensor[torch.as_tensor(indices, device=tensor.device)]

        if self.mask is not None:
            self.tensors, self.mask = {name: pick(tensor) for name, tensor in self.tensors.items()}, pick(self.mask)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.mask is not None:
            self.batch_select_indices(torch.arange(len(self.mask)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number drops that many tokens. A positive one keeps that many, as in transformers 5.17."""
        if self.mask is None or not tokens_to_remove or tokens_to_remove >= self.mask.shape[1]:
            return
        if not self.is_croppable:
            raise ValueError(f"keysieve cannot crop the cache of {self.filled_by.model}, which keeps no old tokens")
        self.mask = self.mask[:, :tokens_to_remove]

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("this cache was filled with keysieve enabled, and the stock model cannot read it")

    lazy_initialization = update
