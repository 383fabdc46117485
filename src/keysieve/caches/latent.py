"""The keys and values of absorbed multi-head latent attention."""

import torch
from torch import Tensor

from keysieve import formats
from keysieve.caches.base import KeyCache, check_new
from keysieve.caches.copy import copy_operation
from keysieve.caches.write import key_cache, write_operation, write_parts_operation
from keysieve.errors import UnsupportedValue
from keysieve.runtime import checks
from keysieve.runtime.explain import explainable

VALUE_DIM = 512
DIMS = (576, 512)


class LatentCache(KeyCache):
    """A view of a paged cache with one KV head, whose value is the first 512 dims of its key.

    Args:
        buffer: uint8 [pages, page_size, 1, 656] (keys of 576), uint8 [pages, page_size, 1, 584 or 528] (keys of 512),
            or bf16, e4m3 or (on a CPU) fp32 [pages, page_size, 576 or 512]. The axis of 1 may be left out.
        format: "fp8_v32" (656), "fp8_v4" (584), "fp8_nope" (528), "bf16", "e4m3" or "fp32". By default, the one that
            fits. "fp8_nope" must be named, as other layouts have its width.
        scale: what the values of a plain e4m3 buffer are multiplied by.
    """

    def __init__(self, buffer: Tensor, format: str | None = None, *, scale: float = 1.0) -> None:
        self._view("latent", buffer, format, scale, "576 or 512")
        if self.dim not in DIMS:
            raise UnsupportedValue(f"buffer has keys of {self.dim} dims; it takes 576 or 512")

    @classmethod
    def empty(
        cls,
        pages: int,
        page_size: int = 64,
        width: int | None = None,
        *,
        format: str | None = None,
        scale: float = 1.0,
        device: torch.device | str | None = None,
    ) -> "LatentCache":
        """A cache of zeros, by default in "fp8_v32".

        `width` is the buffer's last size: 656, 584 or 528 bytes, or 576 or 512 values, by default bf16. A packed
        `format` implies it.
        """
        check_new(pages, page_size, torch.uint8, device)
        checks.optional_integer("width", width, 1)
        if format is None and width in (None, *DIMS):
            format = "fp8_v32" if width is None else "bf16"
        served = formats.served_by("latent", format)
        for kind in served:
            if kind.width is not None and width in (None, kind.width):
                return cls(kind.zeros(pages, page_size, (), device), kind.name, scale=scale)
            if kind.width is None and width is not None and width in DIMS:
                return cls(kind.zeros(pages, page_size, (width,), device), kind.name, scale=scale)
        takes = dict.fromkeys(f"{kind.width} bytes" if kind.width else "576 or 512 values" for kind in served)
        raise UnsupportedValue(f"width is {width}; it takes {', or '.join(takes)}")

    @property
    def value_dim(self) -> int:
        return VALUE_DIM

    @explainable
    def write(
        self, slots: Tensor, keys: Tensor, *, rope: Tensor | None = None, power_of_two_scales: bool = False
    ) -> None:
        """Stores `keys` [tokens, dim] at distinct `slots` [tokens], skipping -1 and any slot outside the cache.

        `rope` [tokens, 64] holds the keys' last dims, if they lie apart. `keys` then has the others.
        `power_of_two_scales` rounds a packed format's scales up, as vLLM does. "fp8_v4" always does.
        """
        if rope is None:
            _WRITE.run(self._storing(slots, keys, rope), keys, self, power_of_two_scales)
        else:
            _WRITE_PARTS.run(self._storing(slots, keys, rope), keys, self, power_of_two_scales, rope)

    @explainable
    def copy(self, source_slots: Tensor, target_slots: Tensor) -> None:
        """Copies entries as they are stored, scales included. A pair with -1, or a slot outside the cache, is skipped.

        The targets must be distinct. All sources are read first, so they may be among the targets.
        """
        _COPY.run(source_slots, self._storing(target_slots), self)


_WRITE = write_operation("write_latent", LatentCache)
_WRITE_PARTS = write_parts_operation(_WRITE)
_COPY = copy_operation("copy_latent", key_cache(LatentCache, written=True))
