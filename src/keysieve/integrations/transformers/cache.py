"""One layer's keys, as a layer of transformers' `DynamicCache` or `StaticCache`. Padding is not stored."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from keysieve.batch.host import Batch
from keysieve.integrations.transformers.selections import Stamp
from keysieve.runtime import checks
from keysieve.runtime.sizes import ceil_div

PAGE_SIZE = 64
UNDOABLE = 32  # the tokens that `crop` can always remove, where a layer keeps only recent ones


class Format(NamedTuple):
    """What a cache was filled by."""

    model: str
    dtype: torch.dtype
    fp8: bool


class Pages(NamedTuple):
    """Each sequence has its own run of pages.

    `sequences` [batch, tokens] gives each token's where they are packed. Otherwise it is None, and a line is one.
    """

    buffer: Tensor
    table: Tensor

    def slots(self, positions: Tensor, sequences: Tensor | None) -> Tensor:
        """From [batch, tokens, ...] to [rows, ...]. A position of -1 stays -1."""
        page = self.table[:, :1] if sequences is None else self.table[sequences, 0]
        first = page.view(*page.shape, *[1] * (positions.dim() - 2)) * self.buffer.shape[1]
        return torch.where(positions < 0, -1, first + positions).flatten(0, 1)

    def batch(self, seen: Tensor, sequences: Tensor | None) -> Batch:
        """Rows that see the first `seen` [batch, tokens] keys."""
        if sequences is None:
            return Batch(self.table, seen[:, -1], visible=seen.flatten())
        numbers = torch.arange(len(self.table) + 1, device=seen.device)
        starts = torch.searchsorted(sequences.flatten().contiguous(), numbers, out_int32=True)
        return Batch(self.table, starts.diff(), starts, max_queries=seen.shape[1], visible=seen.flatten())


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values` [sequences, n, dim] at `index` [sequences, ...]."""
    return values[torch.arange(len(values), device=values.device).view(-1, *[1] * (index.dim() - 1)), index]


def _picked(tensor: Tensor, indices: Tensor) -> Tensor:
    entries = tensor.view(torch.uint8) if tensor.dtype == checks.FP8 else tensor  # torch cannot index e4m3 everywhere
    return entries[torch.as_tensor(indices, device=tensor.device)].view(tensor.dtype)


class PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    """`tensors` all have a leading axis of sequences. `mask` [sequences, tokens so far] is False for padding.

    A tensor is pages, or with three axes each sequence's last real tokens (recent.py). Those go `spare` further back
    than the next call needs, for `crop`.
    """

    is_sliding = record_past = False
    is_croppable = True
    spare = 0
    scales: Mapping[str, float] = {}  # of plain e4m3 pages, by name
    supports_early_init = False
    stamp: Stamp | None = None
    indexer_position_ids = None  # Qwen's decoder reads it, in some releases

    def __init__(self, filled_by: Format) -> None:
        super().__init__()
        self.filled_by = filled_by
        self.reset()

    def reset(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.mask: Tensor | None = None
        self.stamp, self.spare = None, 0
        self.is_initialized = self.is_updating = False

    def pages(
        self, name: str, like: Tensor, keys: int, token: tuple[int, ...], dtype: torch.dtype, page_size: int = PAGE_SIZE
    ) -> Pages:
        """Room for at least `keys` entries of shape `token` in each sequence of `like`. It grows by an eighth."""
        old, needed = self.tensors.get(name), max(1, ceil_div(keys, page_size))
        if old is None or old.shape[1] < needed or not self._may_write(old):
            spare = 0 if self.is_compileable else needed // 8
            pages = max(min(needed + spare, checks.MAX_KEYS // page_size), 0 if old is None else old.shape[1])
            memory = like.new_zeros((len(like), pages, page_size, *token), dtype=dtype)
            if old is not None:
                memory[:, : old.shape[1]] = old.view(dtype)
            self.keep(name, memory)
        buffer = self.tensors[name].flatten(0, 1)
        table = torch.arange(len(buffer), dtype=torch.int32, device=buffer.device).view(len(like), -1)
        # An earlier release pickled e4m3 as bytes. Any view of a dtype makes torch.compile copy the cache to write it.
        return Pages(buffer if buffer.dtype == dtype else buffer.view(dtype), table)

    def _may_write(self, tensor: Tensor) -> bool:
        return torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or not tensor.is_inference()

    def keep(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor

    def advance(self, mask: Tensor, tokens: int) -> None:
        """Ends a call that stored `tokens` more, under a `Step`'s mask."""
        self.mask, self.spare = mask, self.spare_after(tokens)
        self.is_initialized, self.is_updating = True, False

    def spare_after(self, tokens: int) -> int:
        return self.spare + tokens if self.record_past else min(self.spare + tokens, UNDOABLE)

    def activate_past_recording(self, **_: Any) -> None:
        """From now on `crop` can go back to the last `crop`, however far that is."""
        self.record_past = True

    def get_seq_length(self) -> Any:
        return 0 if self.mask is None else self.mask.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.mask is not None:
            self.tensors = {name: _picked(tensor, indices) for name, tensor in self.tensors.items()}
            self.mask = _picked(self.mask, indices)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.mask is not None:
            self.batch_select_indices(torch.arange(len(self.mask)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number drops that many tokens. A positive one keeps that many, as in transformers 5.17."""
        if self.mask is not None:
            kept = self.mask[:, : tokens_to_remove or None]
            removed = self.mask[:, kept.shape[1] :]
            spare = max(min(self.spare - removed.shape[1], UNDOABLE), 0)
            self._undo(removed, self.spare, self.spare - spare)
            self.mask, self.spare = kept, spare

    def _recent(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.dim() == 3}

    def _undo(self, removed: Tensor, undoable: int, narrower: int) -> None:
        """Takes the real tokens of the mask `removed` off the recent ones, which become so many columns `narrower`."""
        if self._recent() and removed.shape[1] > undoable:
            takes = f"it takes the last {UNDOABLE}, or with a DynamicCache all since activate_past_recording()"
            got = f"crop would remove {removed.shape[1]} tokens, but the cache can undo {undoable}"
            raise ValueError(f"{got}; for {self.filled_by.model} {takes}")
        for name, recent in self._recent().items():
            column = torch.arange(narrower, recent.shape[1], device=recent.device)
            self.keep(name, take(recent, (column - removed.sum(1, keepdim=True).to(recent.device)).clamp(min=0)))

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("this cache was filled with keysieve enabled, and the stock model cannot read it")

    lazy_initialization = update


def _pinned(tensor: Tensor) -> Tensor:
    """Lets torch.compile put writes to it in a CUDA graph."""
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(tensor)
    return tensor


class StaticPagedLayer(PagedLayer):
    """No tensor changes its shape or address. `mask` has the full width, and its first `length` columns count.

    A cache's layers share those two, and the last updates them: each tensor that a graph takes costs the host time.
    """

    is_compileable = is_last = True
    spare = UNDOABLE
    mask: Tensor

    def __init__(self, filled_by: Format, like: Tensor, max_cache_len: int, last: "StaticPagedLayer | None") -> None:
        """It takes the sequences and the device of `like`. The cache's last layer is made first."""
        CacheLayerMixin.__init__(self)
        self.filled_by, self.max_cache_len = filled_by, max_cache_len
        self.tensors, self.stamp, self.is_initialized, self.is_updating = {}, None, True, False
        self.undoable, self.is_last = _pinned(like.new_zeros((), dtype=torch.int64)), last is None
        self.mask = last.mask if last else _pinned(like.new_zeros((len(like), max_cache_len), dtype=torch.bool))
        self.length: Tensor = last.length if last else _pinned(like.new_zeros((), dtype=torch.int64))

    @property
    def batch_size(self) -> int:
        return len(self.mask)

    def reset(self) -> None:
        for tensor in (self.length, self.undoable, *self.tensors.values()):
            tensor.zero_()
        self.stamp, self.is_updating = None, False

    def _may_write(self, tensor: Tensor) -> bool:
        return True

    def keep(self, name: str, tensor: Tensor) -> None:
        if name in self.tensors:
            self.tensors[name].copy_(tensor)
        else:
            self.tensors[name] = _pinned(tensor)

    def advance(self, mask: Tensor, tokens: int) -> None:
        if self.is_last:
            self.mask.copy_(mask)
            self.length.add_(tokens)
        if self._recent():
            self.undoable.copy_((self.undoable + tokens).clamp(max=UNDOABLE))
        self.is_updating = False

    def spare_after(self, tokens: int) -> int:
        return UNDOABLE

    def get_seq_length(self) -> Any:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0

    def get_max_length(self) -> int:
        return self.max_cache_len

    def batch_select_indices(self, indices: Tensor) -> None:
        if (count := len(_picked(self.mask[:, :0], indices))) != self.batch_size:
            raise ValueError(f"indices pick {count} sequences; a static cache keeps its {self.batch_size}")
        for tensor in self.tensors.values():
            tensor.copy_(_picked(tensor, indices))
        if self.is_last:
            self.mask.copy_(_picked(self.mask, indices))

    reorder_cache = batch_select_indices

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            kept = self.length + tokens_to_remove if tokens_to_remove < 0 else self.length.clamp(max=tokens_to_remove)
            if self._recent():
                removed = self.mask[:, max(int(kept), 0) : int(self.length)]
                self._undo(removed, int(self.undoable), 0)
                self.undoable.sub_(removed.shape[1])
            if self.is_last:
                self.length.copy_(kept.clamp(min=0))
