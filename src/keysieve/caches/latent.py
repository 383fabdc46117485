"""The keys and values of absorbed multi-head latent attention."""

import torch
from torch import Tensor

from keysieve import checks
from keysieve.caches import packed, plain
from keysieve.caches.slots import check_pages, check_read, check_write
from keysieve.runtime.sizes import ceil_div

VALUE_DIM = 512
PACKED_WIDTHS = (656, 584)
PLAIN_WIDTHS = (576, 512)


class LatentCache:
    """A view of a paged cache with one KV head, whose value is the first 512 dims of its key.

    Args:
        buffer: uint8 [pages, page_size, 1, 656] (DeepSeek-V3.2 and GLM-5, keys of 576), uint8
            [pages, page_size, 1, 584] (DeepSeek-V4, keys of 512), or bf16 [pages, page_size, 576 or 512].
            On a CPU the last may be fp32.
    """

    def __init__(self, buffer: Tensor) -> None:
        if isinstance(buffer, Tensor) and buffer.dtype == torch.uint8:
            packed.check_buffer(buffer, PACKED_WIDTHS)
        else:
            dtypes = plain.dtypes_for(buffer, (torch.bfloat16,))
            checks.tensor("buffer", buffer, ("pages", "page_size", "576 or 512"), dtypes)
            if buffer.shape[2] not in PLAIN_WIDTHS:
                raise ValueError(f"buffer has keys of {buffer.shape[2]} dims; it takes 576 or 512")
        check_pages("buffer", buffer)
        self.buffer = buffer

    @classmethod
    def empty(
        cls, pages: int, page_size: int = 64, width: int = 656, *, device: torch.device | str | None = None
    ) -> "LatentCache":
        """A cache of zeros. `width` is the buffer's last size: 656 or 584 bytes, or 576 or 512 bf16 values."""
        checks.sizes(pages=pages, page_size=page_size)
        if width in PLAIN_WIDTHS:
            return cls(torch.zeros(pages, page_size, width, dtype=torch.bfloat16, device=device))
        if width not in PACKED_WIDTHS:
            raise ValueError(f"width is {width}; it takes 656 or 584 (FP8), or 576 or 512 (bf16)")
        record = packed.LAYOUTS[width].record  # the engines pad each page to whole records
        memory = torch.zeros(pages, ceil_div(page_size * width, record) * record, dtype=torch.uint8, device=device)
        return cls(memory[:, : page_size * width].view(pages, page_size, 1, width))

    @property
    def page_size(self) -> int:
        return self.buffer.shape[1]

    @property
    def dim(self) -> int:
        if self.buffer.dtype != torch.uint8:
            return self.buffer.shape[2]
        layout = packed.LAYOUTS[int(self.buffer.shape[3])]
        return layout.quantized + layout.tail

    @property
    def value_dim(self) -> int:
        return VALUE_DIM

    def write(self, slots: Tensor, keys: Tensor, *, power_of_two_scales: bool = False) -> None:
        """Stores `keys` [tokens, dim] at distinct `slots` [tokens], skipping -1 and any slot outside the cache.

        `power_of_two_scales` rounds the 656-byte layout's scales up, as vLLM does. The 584-byte layout always does.
        """
        check_write("keys", self.buffer, slots, keys, (self.dim,))
        if self.buffer.dtype == torch.uint8:
            packed.write_packed(self.buffer, slots, keys, power_of_two_scales)
        else:
            plain.write_plain(self.buffer, slots, keys, 1.0)

    def read(self, slots: Tensor) -> Tensor:
        """The keys at `slots`, as fp32 [*slots.shape, dim]. A slot outside the cache reads as zeros."""
        check_read(self.buffer, slots)
        return packed.read(self.buffer, slots) if self.buffer.dtype == torch.uint8 else plain.read(self.buffer, slots)
