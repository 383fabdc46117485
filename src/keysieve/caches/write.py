"""Writing to a cache, as an operation. The format has the kernel and the reference."""

import torch

from keysieve import formats
from keysieve.caches.base import ROPE_DIM, KeyCache, check_write
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, FixedLaunches, in_torch, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Group, Leaf, Option, Pages


def key_cache(kind: type[KeyCache], axis: str = "pages", *, optional: bool = False, written: bool = False) -> Group:
    """A cache of one buffer, as an operation's parameter."""
    return Group(kind, {"buffer": Pages(axis, written), "format": Option(str), "scale": Option(float)}, optional)


def _check(args: Arguments) -> None:
    check_write("keys", args.cache.buffer, args.slots, args.keys, (args.cache.dim,))
    checks.flag("power_of_two_scales", args.power_of_two)


def _prepare(call: Call) -> FixedLaunches:
    cache, rope = call.cache, getattr(call, "rope", None)
    writer = formats.named(cache.format).writer
    return FixedLaunches(writer(call, cache.buffer, call.slots, call.keys, cache.scale, call.power_of_two, rope))


def _reference(args: Arguments) -> None:
    slots, keys, cache, power_of_two = args
    formats.named(cache.format).write(cache.buffer, slots, keys, cache.scale, power_of_two)


def write_operation(name: str, kind: type[KeyCache]) -> Operation:
    parameters: dict[str, Leaf | Group] = {
        "slots": Array("rows"),
        "keys": Array("rows _", vectors=True),
        "cache": key_cache(kind, written=True),
        "power_of_two": Option(bool),
    }
    return Operation(name, parameters, _check, [Backend("portable", _prepare), reference(_reference)])


def _check_parts(args: Arguments) -> None:
    slots, keys, cache, power_of_two, rope = args
    check_write("keys, beside rope,", cache.buffer, slots, keys, (cache.dim - ROPE_DIM,))
    check_write("rope", cache.buffer, slots, rope, (ROPE_DIM,))
    checks.flag("power_of_two_scales", power_of_two)


def _declines_parts(call: Call) -> str | None:
    layout = formats.named(call.cache.format).layout
    if layout is not None and layout.tail != ROPE_DIM:
        return f"the format {call.cache.format} has no RoPE part of its own"
    return None


def write_parts_operation(whole: Operation) -> Operation:
    """The same as `whole`, for keys whose last dims lie apart."""

    def joined(args: Arguments) -> None:
        whole.run(args.slots, torch.cat([args.keys, args.rope], 1), args.cache, args.power_of_two)

    parameters = whole.signature.parameters | {"rope": Array("rows _", vectors=True)}
    backends = [Backend("portable", _prepare, _declines_parts), *in_torch(joined)]
    return Operation(f"{whole.name}_parts", parameters, _check_parts, backends)
