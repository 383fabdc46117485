"""One call of one attention layer: its pages, its selection and its indexer's loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve.caches.kv import KVCache
from keysieve.formats.packed import PackedFormat
from keysieve.integrations.transformers import replayed
from keysieve.integrations.transformers.cache import PAGE_SIZE, PagedLayer, Pages
from keysieve.integrations.transformers.step import Step
from keysieve.runtime import checks


class Call(NamedTuple):
    hidden: Tensor
    step: Step
    layer: PagedLayer
    number: int  # of the layer
    arguments: dict[str, Any]

    @property
    def fp8(self) -> bool:
        return self.step.filled_by.fp8

    @property
    def dtype(self) -> torch.dtype:
        """That of the queries, and of the caches unless they are FP8."""
        return torch.bfloat16 if self.fp8 else self.step.filled_by.dtype

    def detached(self) -> "Call":
        """For an indexer, whose loss must not reach the model."""
        return self._replace(hidden=self.hidden.detach())

    def options(self, scale: float) -> dict[str, Any]:
        """For attention."""
        return {"scale": scale, "batch_invariant": self.step.batch_invariant}

    def pages(self, name: str, tokens_per_key: int, dim: int, packed: PackedFormat) -> Pages:
        token, dtype = ((1, packed.width), packed.dtype) if self.fp8 else ((dim,), self.dtype)
        return self._pages(name, tokens_per_key, token, dtype, PAGE_SIZE)

    def plain_pages(self, name: str, token: tuple[int, ...], page_size: int = PAGE_SIZE) -> Pages:
        """An entry for each token, which with `fp8` is e4m3 under `scale(name)`."""
        return self._pages(name, 1, token, checks.FP8 if self.fp8 else self.dtype, page_size)

    def scale(self, name: str) -> float:
        return self.layer.scales.get(name, 1.0) if self.fp8 else 1.0  # or each layer would add a slow guard

    def _shared(self, name: tuple[Any, ...], make: Callable[[], Tensor]) -> Tensor:
        """A static cache's layers have the same pages. A graph would repeat these kernels for each."""
        return self.step.once(name, make) if self.layer.is_compileable else make()

    def new_slots(self, pages: Pages) -> Tensor:
        """Where `pages` take an entry for each new token."""
        step = self.step
        return self._shared(("slots", pages.buffer.shape[1]), lambda: pages.slots(step.positions, step.sequences()))

    def _pages(self, name: str, size: int, token: tuple[int, ...], dtype: torch.dtype, page_size: int) -> Pages:
        if self.step.packing is None:
            pages = self.layer.pages(name, self.hidden, self.step.end // size, token, dtype, page_size)
            return Pages(pages.buffer, self._shared(("table", size, page_size), lambda: pages.table))
        count, table = self.step.packing.pages(size * page_size, self.hidden.device)
        return Pages(self.hidden.new_zeros(count, page_size, *token, dtype=dtype), table)

    def tracked(self, pages: Pages, slots: Tensor, keys: Tensor) -> Pages:
        """`pages` have just been given `keys` [rows, ...]. For gradients, a copy that autograd traces back to those."""
        if not torch.is_grad_enabled():
            return pages
        count = len(pages.buffer) * pages.buffer.shape[1]
        entries = pages.buffer.new_zeros(count + 1, *keys.shape[1:])  # a slot of -1 goes to the last
        return Pages(entries.index_put((slots,), keys.to(entries.dtype))[:count].view(pages.buffer.shape), pages.table)

    def keys_and_values(self, keys: Tensor, values: Tensor, page_size: int = PAGE_SIZE) -> tuple[Pages, KVCache]:
        """Stores the new tokens', [batch, tokens, kv_heads, dim]."""
        k, v = (self.plain_pages(name, keys.shape[2:], page_size) for name in ("keys", "values"))
        slots, keys, values = self.new_slots(k), keys.flatten(0, 1), values.flatten(0, 1)
        scales = self.scale("keys"), self.scale("values")
        KVCache(k.buffer, v.buffer, *scales).write(slots, keys.detach(), values.detach())
        return k, KVCache(self.tracked(k, slots, keys).buffer, self.tracked(v, slots, values).buffer, *scales)

    def selection(self, part: slice, select: Callable[[slice], Tensor]) -> Tensor:
        """The replayed one, or else `select`'s, which takes a run of the part's tokens."""
        if self.number not in self.step.replayed:
            return select(slice(None))
        return replayed.completed(self.step.replayed[self.number][:, part], self.step.positions[:, part] >= 0, select)

    def keep_loss(self, rows: Tensor) -> None:
        assert self.step.losses is not None
        self.step.losses.keep(self.number, rows)
