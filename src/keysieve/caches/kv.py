"""The keys and values of grouped-query attention."""

import torch
from torch import Tensor

from keysieve import formats
from keysieve.caches.base import Cache, check_new, check_pages, check_read, check_scale, check_write
from keysieve.caches.copy import copy_operation
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, FixedLaunches, reference
from keysieve.runtime.explain import explainable
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Group, Leaf, Option, Pages


class KVCache(Cache):
    """A view of paged keys and values, with any strides.

    Args:
        k, v: bf16, fp16, e4m3 or (on a CPU) fp32 [pages, page_size, kv_heads, dim]. Their dims may differ.
        k_scale, v_scale: what the values of e4m3 buffers are multiplied by.
        format: "bf16", "fp16", "e4m3" or "fp32". By default, the one that fits.
    """

    def __init__(
        self, k: Tensor, v: Tensor, k_scale: float = 1.0, v_scale: float = 1.0, format: str | None = None
    ) -> None:
        kind = formats.identify("kv", "k", k, format)
        kind.checked("k", k, ("kv_heads", "dim"))
        checks.tensor("v", v, (*k.shape[:3], "dim"), (k.dtype,), k.device)
        check_pages("k", k)
        checks.integer("k's kv_heads", k.shape[2], 1)
        checks.integer("k's dim", k.shape[3], 1, limit=checks.MAX_HEAD_DIM)
        checks.integer("v's dim", v.shape[3], 1, limit=checks.MAX_HEAD_DIM)
        check_scale("k_scale", k_scale, kind)
        check_scale("v_scale", v_scale, kind)
        self.k, self.v, self.format = k, v, kind.name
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
        check_new(pages, page_size, dtype, device)
        checks.integer("kv_heads", kv_heads, 1, limit=checks.MAX_SLOTS)
        checks.integer("dim", dim, 1, limit=checks.MAX_HEAD_DIM)
        shape = (pages, page_size, kv_heads, dim)
        k, v = torch.zeros(shape, dtype=dtype, device=device), torch.zeros(shape, dtype=dtype, device=device)
        return cls(k, v, k_scale, v_scale)

    @property
    def buffers(self) -> tuple[Tensor, ...]:
        return self.k, self.v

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

    @explainable
    def write(self, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """Stores `k` and `v` [tokens, kv_heads, dim] at distinct `slots`, skipping any outside the cache."""
        _WRITE.run(self._storing(slots, k, v), k, v, self)

    @explainable
    def copy(self, source_slots: Tensor, target_slots: Tensor) -> None:
        """Copies entries as they are stored, scales included. A pair with -1, or a slot outside the cache, is skipped.

        The targets must be distinct. All sources are read first, so they may be among the targets.
        """
        _COPY.run(source_slots, self._storing(target_slots), self)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values at `slots`, as fp32 [*slots.shape, kv_heads, dim]. A slot outside reads as zeros."""
        check_read(self.k, slots)
        read = formats.named(self.format).read
        k, v = self._as_read(read(self.k, slots, self.k_scale), read(self.v, slots, self.v_scale))
        return k, v


def kv_cache(axis: str = "pages", *, optional: bool = False, written: bool = False) -> Group:
    """A `KVCache` as an operation's parameter."""
    buffer, scale = Pages(axis, written), Option(float)
    members: dict[str, Leaf] = {"k": buffer, "v": buffer, "k_scale": scale, "v_scale": scale, "format": Option(str)}
    return Group(KVCache, members, optional)


def _check_write(args: Arguments) -> None:
    slots, k, v, cache = args
    check_write("k", cache.k, slots, k, (cache.kv_heads, cache.dim))
    check_write("v", cache.v, slots, v, (cache.kv_heads, cache.value_dim))


def _prepare_write(call: Call) -> FixedLaunches:
    cache = call.cache
    halves = (cache.k, call.k, cache.k_scale), (cache.v, call.v, cache.v_scale)
    return FixedLaunches(*formats.named(cache.format).kv_writers(call, call.slots, *halves))


def _write_by_reference(args: Arguments) -> None:
    (slots, k, v, cache), write = args, formats.named(args.cache.format).write
    write(cache.k, slots, k, cache.k_scale, False)
    write(cache.v, slots, v, cache.v_scale, False)


_WRITE = Operation(
    "write_kv",
    {
        "slots": Array("rows"),
        "k": Array("rows _ _", vectors=True),
        "v": Array("rows _ _", vectors=True),
        "cache": kv_cache(written=True),
    },
    _check_write,
    [Backend("portable", _prepare_write), reference(_write_by_reference)],
)
_COPY = copy_operation("copy_kv", kv_cache(written=True))
