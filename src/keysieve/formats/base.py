"""What every format has, and finding the format of a buffer."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from keysieve.errors import UnsupportedValue
from keysieve.runtime import checks
from keysieve.runtime.launch import Launch, Target
from keysieve.runtime.symbols import Operand

Holder = Literal["index", "latent", "kv"]  # the class of cache
Half = tuple[Operand, Operand, float]  # a buffer, what to store in it, and its scale


class Layout(NamedTuple):
    """Where a page of grouped values keeps token i, in bytes. Kernels take it as a constant.

    Its `quantized` values start at `record * i`, and its `tail` bf16 values `tail_at` further on. Its scales, one for
    each `group` of values, start at `scale_plane * page_size + scale_at + scale_stride * i`.
    """

    quantized: int
    group: int
    tail: int
    record: int
    tail_at: int
    scale_plane: int
    scale_at: int
    scale_stride: int
    exponent_scales: bool = False  # a byte b means 2 ** (b - 127); otherwise scales are fp32
    bits: int = 8  # of a value: e4m3, or e2m1

    def scales_at(self, page_size: int) -> int:
        """Where a page's first token has its scales."""
        return self.scale_plane * page_size + self.scale_at


class Format(ABC):
    """A named way to store keys, with its layout, its quantiser and its reference.

    Attributes:
        holders: the caches that may have it.
        dtype: the buffer's.
        width: the bytes for each token, if the buffer is raw bytes [pages, page_size, 1, width].
        layout: set if kernels can read it as grouped values.
        quantized: whether it holds fewer than 16 bits a value, so that queries are not in its dtype.
        takes_scale: whether the cache has one scale for the whole buffer.
        on_gpu: false if only the reference reads it.
        mistaken_for: other data of the same width. The caller must then name the format.
        power_of_two_queries: whether index queries are quantised with such scales, which keeps MXFP4 values exact.
    """

    name: str
    holders: tuple[Holder, ...]
    dtype: torch.dtype
    width: int | None = None
    layout: Layout | None = None
    quantized: bool = True
    takes_scale: bool = False
    on_gpu: bool = True
    mistaken_for: str | None = None
    power_of_two_queries: bool = False

    @abstractmethod
    def checked(self, name: str, buffer: Tensor, axes: tuple[str, ...]) -> Tensor:
        """The buffer as a cache keeps it. `axes` names a token's, as values."""

    @abstractmethod
    def dim(self, buffer: Tensor | Operand) -> int:
        """Of a key."""

    @abstractmethod
    def zeros(self, pages: int, page_size: int, token: tuple[int, ...], device: torch.device | str | None) -> Tensor:
        """A buffer for keys of shape `token`."""

    @abstractmethod
    def stored(self, buffer: Tensor) -> list[Tensor]:
        """Views [pages, page_size, ...] that hold, among them, every byte of each token."""

    @abstractmethod
    def read(self, buffer: Tensor, slots: Tensor, scale: float) -> Tensor:
        """The reference for kernels that read it: fp32 keys, and zeros for a slot outside the buffer."""

    @abstractmethod
    def write(self, buffer: Tensor, slots: Tensor, keys: Tensor, scale: float, power_of_two: bool) -> None:
        """The reference for `writer`, which stores the same bytes."""

    @abstractmethod
    def writer(
        self,
        target: Target,
        buffer: Operand,
        slots: Operand,
        keys: Operand,
        scale: float,
        power_of_two: bool,
        rope: Operand | None = None,
    ) -> Launch:
        """The launch that quantises and stores `keys`, whose last dims may lie apart in `rope`."""

    def kv_writers(self, target: Target, slots: Operand, keys: Half, values: Half) -> list[Launch]:
        """The launches that store both halves of a `KVCache`."""
        return [self.writer(target, buffer, slots, source, scale, False) for buffer, source, scale in (keys, values)]


_FORMATS: dict[str, Format] = {}
_SERVED: dict[Holder, dict[torch.dtype, list[Format]]] = {"index": {}, "latent": {}, "kv": {}}


def register(format: Format) -> None:
    assert format.name not in _FORMATS, format.name
    _FORMATS[format.name] = format
    for holder in format.holders:
        _SERVED[holder].setdefault(format.dtype, []).append(format)


def named(name: str) -> Format:
    return _FORMATS[name]


def served_by(holder: Holder, name: str | None = None) -> list[Format]:
    """The formats that a class of cache may have, or just the one that the caller named."""
    formats = [format for group in _SERVED[holder].values() for format in group]
    if name is not None and not isinstance(name, str):
        raise TypeError(f"format is a {type(name).__name__}; it takes a name")
    if chosen := [format for format in formats if name in (None, format.name)]:
        return chosen
    raise UnsupportedValue(f"format is {name!r}; it takes {' or '.join(repr(format.name) for format in formats)}")


def identify(holder: Holder, label: str, buffer: Tensor, name: str | None) -> Format:
    """The format that `name` gives, or else the only one that has the buffer's dtype and width."""
    checks.is_tensor(label, buffer)
    formats = _SERVED[holder].get(buffer.dtype, []) if name is None else served_by(holder, name)
    if not formats or formats[0].dtype != buffer.dtype or not (formats[0].on_gpu or buffer.is_cpu):
        dtypes = [format.dtype for format in served_by(holder, name) if format.on_gpu or buffer.is_cpu]
        checks.dtype(label, buffer.dtype, list(dict.fromkeys(dtypes)))
    fitting = [one for one in formats if not buffer.dim() or one.width is None or one.width == buffer.shape[-1]]
    if not fitting:
        widths = " or ".join(str(format.width) for format in formats)
        error = UnsupportedValue if name is None else ValueError
        raise error(f"{label} has {buffer.shape[-1]} bytes a token; it takes {widths}")
    if len(fitting) > 1 and buffer.dim():
        raise ValueError(f"{label} may be {' or '.join(format.name for format in fitting)}; give format=")
    if name is None and (other := fitting[0].mistaken_for):
        takes = f"give format={fitting[0].name!r} if it is that"
        raise UnsupportedValue(f"{label} has {fitting[0].width} bytes a token, as {other} do too; {takes}")
    return fitting[0]
