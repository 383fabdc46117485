"""Writing to a cache, as an operation. The format has the kernel and the reference."""

from typing import Any

from torch import Tensor

from keysieve import formats
from keysieve.caches.base import KeyCache, check_write
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, FixedLaunches, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Group, Leaf, Option, Pages


def key_cache(kind: type[KeyCache], axis: str = "pages", *, optional: bool = False, written: bool = False) -> Group:
    """A cache of one buffer, as an operation's parameter."""
    return Group(kind, {"buffer": Pages(axis, written), "format": Option(str), "scale": Option(float)}, optional)


def _check(slots: Tensor, keys: Tensor, cache: Any, power_of_two: bool) -> None:
    check_write("keys", cache.buffer, slots, keys, (cache.dim,))
    checks.flag("power_of_two_scales", power_of_two)


def _prepare(call: Call) -> FixedLaunches:
    cache = call.cache
    writer = formats.named(cache.format).writer
    return FixedLaunches(writer(call, cache.buffer, call.slots, call.keys, cache.scale, call.power_of_two))


def _reference(slots: Tensor, keys: Tensor, cache: KeyCache, power_of_two: bool) -> None:
    formats.named(cache.format).write(cache.buffer, slots, keys, cache.scale, power_of_two)


def write_operation(name: str, kind: type[KeyCache]) -> Operation:
    parameters: dict[str, Leaf | Group] = {
        "slots": Array("rows"),
        "keys": Array("rows _", vectors=True),
        "cache": key_cache(kind, written=True),
        "power_of_two": Option(bool),
    }
    return Operation(name, parameters, _check, [Backend("portable", "gpu", _prepare), reference(_reference)])
