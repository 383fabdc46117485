"""The keys and values of grouped-query attention."""

import torch
from torch import Tensor

from keysieve import checks
from keysieve.caches import plain
from keysieve.caches.slots import check_pages, check_read, check_scale, check_write


class KVCache:
    """A view of paged keys and values, with any strides.

    Args:
        k, v: bf16, fp16, e4m3 or (on a CPU) fp32 [pages, page_size, kv_heads, dim]. Their dims may differ.
        k_scale, v_scale: what the values of e4m3 buffers are multiplied by.
    """

    def __init__(self, k: Tensor, v: Tensor, k_scale: float = 1.0, v_scale: float = 1.0) -> None:
        checks.tensor("k", k, ("pages", "page_size", "kv_heads", "dim"), plain.dtypes_for(k))
        checks.tensor("v", v, (*k.shape[:3], "dim"), (k.dtype,), k.device)
        check_pages("k", k)
        checks.integer("k's kv_heads", k.shape[2], 1)
        checks.integer("k's dim", k.shape[3], 1, checks.MAX_HEAD_DIM)
        checks.integer("v's dim", v.shape[3], 1, checks.MAX_HEAD_DIM)
        check_scale("k_scale", k_scale, k)
        check_scale("v_scale", v_scale, v)
        self.k, self.v = k, v
        self.k_scale, self.v_scale = float(k_scale), float(v_scale)

    @classmethod
    def empty(
        cls,
        pages: int,
        page_size: int,
        kv_heads: int,
        dim: int,
        *,
        dtype: torch.dtype = torch.bfloat16,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        device: torch.device | str | None = None,
    ) -> "KVCache":
        """A cache of zeros."""
        checks.sizes(pages=pages, page_size=page_size, kv_heads=kv_heads, dim=dim)
        shape = (pages, page_size, kv_heads, dim)
        k, v = torch.zeros(shape, dtype=dtype, device=device), torch.zeros(shape, dtype=dtype, device=device)
        return cls(k, v, k_scale, v_scale)

    @property
    def page_size(self) -> int:
        return self.k.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def dim(self) -> int:
        return self.k.shape[3]

    @property
    def value_dim(self) -> int:
        return self.v.shape[3]

    def write(self, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """Stores `k` and `v` [tokens, kv_heads, dim] at distinct `slots`, skipping any outside the cache."""
        check_write("k", self.k, slots, k, (self.kv_heads, self.dim))
        check_write("v", self.v, slots, v, (self.kv_heads, self.value_dim))
        if not torch.compiler.is_compiling():  # before the keys are written, not between the two launches
            checks.separate({"the cache's buffer": self.v}, {"slots": slots, "the values to write": v})
        plain.write_plain(self.k, slots, k, self.k_scale)
        plain.write_plain(self.v, slots, v, self.v_scale)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values at `slots`, as fp32 [*slots.shape, kv_heads, dim]. A slot outside reads as zeros."""
        check_read(self.k, slots)
        return plain.read(self.k, slots, self.k_scale), plain.read(self.v, slots, self.v_scale)
