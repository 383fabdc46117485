"""Finding our layers in a caller's cache, or putting them there. Layers of linear attention stay transformers' own."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, StaticCache

from keysieve.errors import UnsupportedType, UnsupportedValue
from keysieve.integrations.transformers.cache import Format, PagedLayer, StaticPagedLayer
from keysieve.integrations.transformers.packing import PackedCache
from keysieve.integrations.transformers.step import expect
from keysieve.runtime import checks

_FILLED_BY_STOCK = "the cache was filled by the stock model; keysieve takes an empty one, or one that it filled"


def layers_for(cache: Any, indices: list[int], filled_by: Format, inputs: Tensor) -> dict[int, PagedLayer]:
    """The layers at `indices` that earlier calls filled, or else new ones. It changes nothing."""
    if isinstance(cache, PackedCache):
        raise UnsupportedValue("the cache is from a call of packed sequences, which keeps none; it cannot be continued")
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        got = "offloaded" if getattr(cache, "offloading", False) else f"a {type(cache).__name__}"
        raise UnsupportedType(f"the cache is {got}; keysieve takes a plain DynamicCache or StaticCache")
    ours = {index: layer for index, layer in enumerate(cache.layers) if isinstance(layer, PagedLayer)}
    if any(layer.is_updating for layer in ours.values()):
        raise ValueError("the cache was left half written by a call that failed; start a new one")
    first = next(iter(ours.values()), None)
    if first is not None and first.mask is not None:
        if first.filled_by != filled_by or list(ours) != indices:
            got, takes = f"{len(ours)} layers of {first.filled_by}", f"{len(indices)} of {filled_by}"
            raise ValueError(f"the cache holds {got}; this model takes {takes}")
        return ours
    for length in [cache.layers[index].get_seq_length() for index in indices if index < len(cache.layers)]:
        if isinstance(length, Tensor):
            expect(length == 0, _FILLED_BY_STOCK)
        elif length:
            raise UnsupportedValue(_FILLED_BY_STOCK)
    if type(cache) is DynamicCache:
        return {index: PagedLayer(filled_by) for index in indices}
    room = static_room(cache)
    checks.integer("the cache's max_cache_len", room, 1, limit=checks.MAX_KEYS)
    last = StaticPagedLayer(filled_by, inputs, room, None)
    return {index: StaticPagedLayer(filled_by, inputs, room, last) for index in indices[:-1]} | {indices[-1]: last}


def static_room(cache: Any) -> int:
    """A stock layer with a window holds only that, and then has the whole length under another name."""
    names = ("max_cache_len", "max_compression_len")
    return max(getattr(layer, name, 0) for layer in cache.layers for name in names)


def begin_update(cache: Any, layers: dict[int, PagedLayer], config: Any) -> None:
    """Each layer is marked until it has stored the call's tokens."""
    count = config.num_hidden_layers
    if [index for index, layer in enumerate(cache.layers) if layers.get(index) is layer] != list(layers):
        theirs = cache.layers if count in (len(cache.layers), len(layers)) else DynamicCache(config=config).layers
        records = any(getattr(layer, "record_past", False) for layer in cache.layers)
        for layer in layers.values():
            layer.record_past = records
        cache.layers = [layers[index] if index in layers else theirs[index] for index in range(count)]
    for layer in layers.values():
        layer.is_updating = True
