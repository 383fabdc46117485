"""What the caches share: checks, and the cache that is one buffer."""

import torch
from torch import Tensor

from keysieve import formats
from keysieve.caches import dropped
from keysieve.errors import UnsupportedValue
from keysieve.runtime import checks
from keysieve.runtime.refusal import refusal

ROPE_DIM = 64  # the last dims of a latent, which a caller may hold apart


def check_pages(name: str, buffer: Tensor) -> None:
    pages, page_size = buffer.shape[:2]
    if not 0 < pages * page_size <= checks.MAX_SLOTS:
        raise UnsupportedValue(f"{name} has {pages} pages of {page_size}; it takes 1 to 2**31 slots")


def check_new(pages: int, page_size: int, dtype: object, device: object) -> None:
    """What `empty` checks before it allocates."""
    checks.sizes(pages=pages, page_size=page_size)
    checks.integer("pages × page_size", int(pages) * int(page_size), 1, limit=checks.MAX_SLOTS)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is a {type(dtype).__name__}; it takes a torch.dtype")
    checks.new_device(device)


def check_scale(name: str, scale: float, format: formats.Format) -> None:
    checks.positive_fp32(name, scale)
    if scale != 1.0 and not format.takes_scale:
        raise UnsupportedValue(f"{name} is {scale}, but only a float8_e4m3fn buffer takes a per-tensor scale")


def check_read(buffer: Tensor, slots: Tensor) -> None:
    checks.tensor("slots", slots, ("any",) * checks.is_tensor("slots", slots).dim(), checks.INTEGERS, buffer.device)


def check_write(name: str, buffer: Tensor, slots: Tensor, values: Tensor, token: tuple[int, ...]) -> None:
    checks.tensor("slots", slots, ("tokens",), checks.INTEGERS, buffer.device)
    checks.tensor(name, values, (slots.shape[0], *token), checks.FLOATS, buffer.device)


class Cache:
    """What autograd needs to know of any cache. `write` and `copy` cut keys off from their graph."""

    @property
    def buffers(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    @property
    def requires_grad(self) -> bool:
        for buffer in self.buffers:
            if buffer.requires_grad:
                return True
        return dropped.process.has_dropped and dropped.may_be_marked(self.buffers)

    def _as_read(self, *entries: Tensor) -> tuple[Tensor, ...]:
        codes = [buffer for buffer in self.buffers if buffer.requires_grad and buffer.dtype == checks.FP8]
        if codes and torch.is_grad_enabled():
            zero = refusal("read has no gradient for a float8_e4m3fn buffer; detach it", codes, codes[0].device)
            entries = tuple([one + zero for one in entries])
        return dropped.refuse("read", "the cache", self.buffers, entries, self.buffers)

    def _storing(self, slots: Tensor, keys: Tensor | None = None, more: Tensor | None = None) -> Tensor:
        """Passes on a write's slots. A buffer with a history would get gradients for entries that are gone."""
        if not torch.is_grad_enabled():
            return slots
        drops = getattr(keys, "requires_grad", False) or getattr(more, "requires_grad", False)
        for buffer in self.buffers:
            drops = drops or not buffer.is_leaf
        return dropped.mark(slots, self.buffers) if drops else slots


class KeyCache(Cache):
    """A view of one paged buffer of keys, in the format whose name is `format`."""

    buffer: Tensor
    format: str
    scale: float

    def _view(self, holder: formats.Holder, buffer: Tensor, format: str | None, scale: float, axis: str) -> None:
        kind = formats.identify(holder, "buffer", buffer, format)
        buffer = kind.checked("buffer", buffer, (axis,))
        check_pages("buffer", buffer)
        check_scale("scale", scale, kind)
        self.buffer, self.format, self.scale = buffer, kind.name, float(scale)

    @property
    def buffers(self) -> tuple[Tensor, ...]:
        return (self.buffer,)

    @property
    def page_size(self) -> int:
        return self.buffer.shape[1]

    @property
    def dim(self) -> int:
        return formats.named(self.format).dim(self.buffer)

    def read(self, slots: Tensor) -> Tensor:
        """The keys at `slots`, as fp32 [*slots.shape, dim]. A slot outside the cache reads as zeros."""
        check_read(self.buffer, slots)
        return self._as_read(formats.named(self.format).read(self.buffer, slots, self.scale))[0]
