"""The keys and values of absorbed multi-head latent attention."""

import torch
from torch import Tensor

from keysieve import formats
from keysieve.caches.base import KeyCache, check_new
from keysieve.caches.write import write_operation
from keysieve.errors import UnsupportedValue
from keysieve.runtime import checks
from keysieve.runtime.observe import explainable

VALUE_DIM = 512
DIMS = (576, 512)


class LatentCache(KeyCache):
    """A view of a paged cache with one KV head, whose value is the first 512 dims of its key.

    Args:
        buffer: uint8 [pages, page_size, 1, 656] (DeepSeek-V3.2 and GLM-5, keys of 576), uint8
            [pages, page_size, 1, 584] (DeepSeek-V4, keys of 512), or bf16 [pages, page_size, 576 or 512].
            On a CPU the last may be fp32. The axis of 1 may be left out.
        format: "fp8_v32" (656), "fp8_v4" (584), "bf16" or "fp32". By default, the one that fits.
        scale: for a format with one scale for the whole buffer. None of these has one, so it is 1.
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
        device: torch.device | str | None = None,
    ) -> "LatentCache":
        """A cache of zeros, by default in "fp8_v32".

        `width` is the buffer's last size: 656 or 584 bytes, or 576 or 512 bf16 values. A packed `format` implies it.
        """
        check_new(pages, page_size, torch.uint8, device)
        checks.optional_integer("width", width, 1)
        if format is None and width in (None, *DIMS):
            format = "fp8_v32" if width is None else "bf16"
        served = formats.served_by("latent", format)
        for kind in served:
            if kind.width is not None and width in (None, kind.width):
                return cls(kind.zeros(pages, page_size, (), device), kind.name)
            if kind.width is None and width is not None and width in DIMS:
                return cls(kind.zeros(pages, page_size, (width,), device), kind.name)
        takes = dict.fromkeys(f"{kind.width} bytes" if kind.width else "576 or 512 values" for kind in served)
        raise UnsupportedValue(f"width is {width}; it takes {', or '.join(takes)}")

    @property
    def value_dim(self) -> int:
        return VALUE_DIM

    @explainable
    def write(self, slots: Tensor, keys: Tensor, *, power_of_two_scales: bool = False) -> None:
        """Stores `keys` [tokens, dim] at distinct `slots` [tokens], skipping -1 and any slot outside the cache.

        `power_of_two_scales` rounds the scales of "fp8_v32" up, as vLLM does. "fp8_v4" always does.
        """
        _WRITE.run(slots, keys, self, power_of_two_scales)


_WRITE = write_operation("write_latent", LatentCache)
