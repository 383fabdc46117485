"""A cache of either class and a list of what to read from it, in the one form that the back ends take."""

from typing import Any, NamedTuple

from keysieve import formats
from keysieve.caches.latent import VALUE_DIM
from keysieve.runtime.backends import Call
from keysieve.runtime.symbols import Operand


class Source(NamedTuple):
    """A latent has no `values`, since those are its key's first dims. `listed` holds slots or blocks."""

    format: formats.Format
    keys: Operand
    values: Operand | None
    listed: Operand | None
    key_scale: float
    value_scale: float = 1.0

    @property
    def page_size(self) -> int:
        return int(self.keys.shape[1])

    @property
    def kv_heads(self) -> int:
        return 1 if self.values is None else int(self.keys.shape[2])

    @property
    def dim(self) -> int:
        return self.format.dim(self.keys)

    @property
    def value_dim(self) -> int:
        return VALUE_DIM if self.values is None else self.format.dim(self.values)

    @property
    def k(self) -> int:
        return 0 if self.listed is None else int(self.listed.shape[-1])


def _source(cache: Any, listed: Operand | None) -> Source:
    format = formats.named(cache.format)
    if hasattr(cache, "buffer"):
        return Source(format, cache.buffer, None, listed, cache.scale)
    return Source(format, cache.k, cache.v, listed, cache.k_scale, cache.v_scale)


def sources_of(call: Call) -> list[Source]:
    """One, or for `sparse_attention` with `extra`, two."""
    if hasattr(call, "batch"):
        return [_source(call.cache, call.blocks)]
    pairs = ((call.cache, call.slots), (call.extra_cache, call.extra_slots))
    return [_source(cache, slots) for cache, slots in pairs if cache is not None]
