"""The indexer's keys."""

import torch
from torch import Tensor

from keysieve import checks
from keysieve.caches import packed, plain
from keysieve.caches.slots import check_pages, check_read, check_scale, check_write

PACKED_WIDTH = 132
PACKED_DIM = packed.LAYOUTS[PACKED_WIDTH].quantized


class IndexCache:
    """A view of a paged cache of index keys.

    Args:
        buffer: uint8 [pages, page_size, 1, 132], which holds 128 e4m3 values and an fp32 scale for each key;
            or bf16, fp16, e4m3 or (on a CPU) fp32 [pages, page_size, dim].
        scale: what the values of a plain e4m3 buffer are multiplied by.
    """

    def __init__(self, buffer: Tensor, scale: float = 1.0) -> None:
        if isinstance(buffer, Tensor) and buffer.dtype == torch.uint8:
            packed.check_buffer(buffer, (PACKED_WIDTH,))
        else:
            checks.tensor("buffer", buffer, ("pages", "page_size", "dim"), plain.dtypes_for(buffer))
            checks.integer("buffer's dim", buffer.shape[2], 1, checks.MAX_HEAD_DIM)
        check_pages("buffer", buffer)
        check_scale("scale", scale, buffer)
        self.buffer = buffer
        self.scale = float(scale)

    @classmethod
    def empty(
        cls,
        pages: int,
        page_size: int = 64,
        dim: int = PACKED_DIM,
        *,
        dtype: torch.dtype = torch.uint8,
        scale: float = 1.0,
        device: torch.device | str | None = None,
    ) -> "IndexCache":
        """A cache of zeros. The default dtype, uint8, gives the engines' packed FP8 layout."""
        checks.sizes(pages=pages, page_size=page_size, dim=dim)
        if dtype == torch.uint8 and dim != PACKED_DIM:
            raise ValueError(f"dim is {dim}; the packed FP8 layout takes {PACKED_DIM}")
        token = (1, PACKED_WIDTH) if dtype == torch.uint8 else (dim,)
        return cls(torch.zeros(pages, page_size, *token, dtype=dtype, device=device), scale)

    @property
    def page_size(self) -> int:
        return self.buffer.shape[1]

    @property
    def dim(self) -> int:
        return PACKED_DIM if self.buffer.dtype == torch.uint8 else self.buffer.shape[2]

    def write(self, slots: Tensor, keys: Tensor, *, power_of_two_scales: bool = False) -> None:
        """Stores `keys` [tokens, dim] at distinct `slots` [tokens], skipping -1 and any slot outside the cache.

        `power_of_two_scales` rounds the packed layout's scales up, as vLLM does.
        """
        check_write("keys", self.buffer, slots, keys, (self.dim,))
        if self.buffer.dtype == torch.uint8:
            packed.write_packed(self.buffer, slots, keys, power_of_two_scales)
        else:
            plain.write_plain(self.buffer, slots, keys, self.scale)

    def read(self, slots: Tensor) -> Tensor:
        """The keys at `slots`, as fp32 [*slots.shape, dim]. A slot outside the cache reads as zeros."""
        check_read(self.buffer, slots)
        if self.buffer.dtype == torch.uint8:
            return packed.read(self.buffer, slots)
        return plain.read(self.buffer, slots, self.scale)


def check_index_queries(q: Tensor, cache: IndexCache) -> None:
    checks.instance("cache", cache, IndexCache)
    dtypes = (cache.buffer.dtype,) if cache.buffer.dtype in checks.FLOATS else (checks.FP8, *checks.HALVES)
    checks.tensor("q", q, ("rows", "heads", cache.dim), dtypes, cache.buffer.device)
    checks.integer("q's heads", q.shape[1], 1)
