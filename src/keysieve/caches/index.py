"""The indexer's keys."""

import torch
from torch import Tensor

from keysieve import formats
from keysieve.caches.base import KeyCache, check_new
from keysieve.caches.copy import copy_operation
from keysieve.caches.write import key_cache, write_operation
from keysieve.formats.fp8_index import FP8_INDEX
from keysieve.runtime import checks
from keysieve.runtime.explain import explainable


class IndexCache(KeyCache):
    """A view of a paged cache of index keys.

    Args:
        buffer: uint8 [pages, page_size, 1, 132], which holds 128 e4m3 values and an fp32 scale for each key;
            uint8 [pages, page_size, 1, 68], which holds 128 MXFP4 values;
            or bf16, fp16, e4m3 or (on a CPU) fp32 [pages, page_size, dim]. The axis of 1 may be left out.
        scale: what the values of a plain e4m3 buffer are multiplied by. A name in its place is taken as `format`.
        format: "fp8_index", "mxfp4_index", "bf16", "fp16", "e4m3" or "fp32". By default, the one that fits.
    """

    def __init__(self, buffer: Tensor, scale: float | str = 1.0, format: str | None = None) -> None:
        if isinstance(scale, str) and format is None:
            format = scale
            scale = 1.0
        self._view("index", buffer, format, scale, "dim")  # type: ignore[arg-type]
        checks.integer("buffer's dim", self.dim, 1, limit=checks.MAX_HEAD_DIM)

    @classmethod
    def empty(
        cls,
        pages: int,
        page_size: int = 64,
        dim: int = 128,
        *,
        dtype: torch.dtype = torch.uint8,
        scale: float = 1.0,
        format: str | None = None,
        device: torch.device | str | None = None,
    ) -> "IndexCache":
        """A cache of zeros, in `format` or else of `dtype`. The default, uint8, gives the engines' "fp8_index"."""
        check_new(pages, page_size, dtype, device)
        checks.integer("dim", dim, 1, limit=checks.MAX_HEAD_DIM)
        if format is None and dtype != FP8_INDEX.dtype:
            return cls(torch.zeros(pages, page_size, dim, dtype=dtype, device=device), scale)
        (kind,) = formats.served_by("index", FP8_INDEX.name if format is None else format)
        return cls(kind.zeros(pages, page_size, (dim,), device), scale, kind.name)

    @explainable
    def write(self, slots: Tensor, keys: Tensor, *, power_of_two_scales: bool = False) -> None:
        """Stores `keys` [tokens, dim] at distinct `slots` [tokens], skipping -1 and any slot outside the cache.

        `power_of_two_scales` rounds a packed format's scales up, as vLLM does.
        """
        _WRITE.run(self._storing(slots, keys), keys, self, power_of_two_scales)

    @explainable
    def copy(self, source_slots: Tensor, target_slots: Tensor) -> None:
        """Copies entries as they are stored, scales included. A pair with -1, or a slot outside the cache, is skipped.

        The targets must be distinct. All sources are read first, so they may be among the targets.
        """
        _COPY.run(source_slots, self._storing(target_slots), self)


_WRITE = write_operation("write_index", IndexCache)
_COPY = copy_operation("copy_index", key_cache(IndexCache, written=True))


def check_index_queries(q: Tensor, cache: IndexCache, prefix: str = "") -> None:
    checks.instance(f"{prefix}cache", cache, IndexCache)
    dtypes = (checks.FP8, *checks.HALVES) if formats.named(cache.format).quantized else (cache.buffer.dtype,)
    checks.tensor(f"{prefix}q", q, ("rows", "heads", cache.dim), dtypes, cache.buffer.device)
    checks.integer(f"{prefix}q's heads", q.shape[1], 1)
