"""Skipping an adapter's checks and views, on a call whose arguments have a layout that it has already served."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from keysieve.runtime import operation, overlap, overwrites
from keysieve.runtime.backends import HostFunction
from keysieve.runtime.observe import observing
from keysieve.runtime.operation import Planned
from keysieve.runtime.symbols import VECTOR_BYTES, Frame, generate

Function = TypeVar("Function", bound=Callable[..., Any])
Repeat = Callable[[Sequence[Any], list[int]], Any]  # takes the arguments and their addresses

_TENSORS = (Tensor, torch.nn.Parameter)
_OPTIONS = (type(None), bool, int, float, str)
_DECLINED = object()


def shortcut(*unread: str) -> Callable[[Function], Function]:
    """For a function that checks its arguments, takes views of them, allocates its results and runs one operation.

    It must write nothing itself, and return None, a tensor or a tuple of those. The first call with a layout notes
    which argument or result each operand lies in. Later ones only allocate and launch. A layout gets no shortcut if an
    operand lies in none of them, as a copy does, or in two.

    Args:
        unread: the parameters on which nothing depends.
    """

    def decorate(function: Function) -> Function:
        known: dict[Any, Repeat | None] = {}
        operation.CACHES.append(known)

        def learn(layout: Any, values: Sequence[Any], call: Callable[[], Any]) -> Any:
            launched: list[tuple[Planned, Frame]] = []

            def note(planned: Planned, frame: Frame) -> bool:
                launched.append((planned, frame))
                return True

            with observing(note):
                results = call()
            repeat = _repeat(*launched[0], values, results) if len(launched) == 1 else None
            operation.remember(known, operation.MAX_PLANS, layout, repeat)
            return results

        names = {"function": function, "known": known, "learn": learn, "DECLINED": _DECLINED}
        names |= {"TENSORS": _TENSORS, "OPTIONS": _OPTIONS, "operation": operation, "tracing": is_dynamo_compiling}
        call = generate("call", _lines(inspect.signature(function), unread), partial=functools.partial, **names)
        call.__defaults__, call.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return cast(Function, functools.wraps(function)(call))

    return decorate


def _lines(signature: inspect.Signature, unread: Sequence[str]) -> list[str]:
    """The source of a function with these parameters."""
    bare = [one.replace(default=one.empty, annotation=one.empty) for one in signature.parameters.values()]
    read, given = [one.name for one in bare if one.name not in unread], ", ".join(f"{n.name}={n.name}" for n in bare)
    lines = [
        f"def call{inspect.Signature(bare)}:",
        " if tracing() or operation.observers:",
        f"  return function({given})",
    ]
    for name in read:
        lines += [
            f" if type({name}) in TENSORS:",
            "  try:",
            f"   {name}_at = {name}.data_ptr()",
            f"   {name}_is = {name}.dtype, {name}.device, {name}.shape, {name}.stride(), {name}_at % {VECTOR_BYTES}",
            "  except RuntimeError:",  # the checks name the cause
            f"   return function({given})",
            f" elif type({name}) in OPTIONS:",
            f"  {name}_at, {name}_is = 0, ({name}, type({name}))",
            " else:",
            f"  return function({given})",
        ]
    return [
        *lines,
        f" layout = operation.settings(), {', '.join(f'{name}_is' for name in read)}",
        f" values, repeat = ({', '.join(read)},), known.get(layout, DECLINED)",
        " if repeat is DECLINED:",
        f"  return learn(layout, values, partial(function, {given}))",
        f" if repeat is None or (results := repeat(values, [{', '.join(f'{name}_at' for name in read)}])) is DECLINED:",
        f"  return function({given})",
        " return results",
    ]


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    """Of a view such as `like`, which starts its storage, with as much memory behind it."""
    shape, steps, dtype, device = like.shape, like.stride(), like.dtype, like.device
    (low, high), size = overlap.span(like), like.untyped_storage().nbytes()
    if high - low == size:
        return functools.partial(torch.empty_strided, shape, steps, dtype=dtype, device=device)
    whole = functools.partial(torch.empty, size // like.itemsize, dtype=dtype, device=device)
    return lambda: whole().as_strided(shape, steps)


def _repeat(planned: Planned, frame: Frame, values: Sequence[Any], results: Any) -> Repeat | None:
    """What does the same as the call that was just made, or None if that cannot be told from its addresses."""
    if isinstance(planned.choice.prepared, HostFunction) or planned.choice.call.copies.dtypes:
        return None  # those need the operation's own tensors
    parts = results if isinstance(results, tuple) else (results,)
    fresh = [part for part in parts if part is not None and not any(part is value for value in values)]
    if any(part.storage_offset() for part in fresh):
        return None
    sources = [*values, *fresh, None]
    spans = {index: overlap.span(one) for index, one in enumerate(sources) if isinstance(one, Tensor)}
    if any(isinstance(one, Tensor) and not one.numel() for one in sources):
        return None
    places = []
    for name, address in vars(frame).items():
        if name.endswith("_at"):
            holders = [(name, index, address - low) for index, (low, high) in spans.items() if low <= address < high]
            if len(holders) != 1:
                return None
            places += holders
    allocators, new_frame = [_allocator(part) for part in fresh], type(frame)
    picks = [
        next(index for index, one in enumerate(sources) if one is part) if part is not None else -1 for part in parts
    ]
    outputs = {f"{path.replace('.', '_')}_at" for path in planned.resolved.written}
    written = [index for name, index, _ in places if name in outputs and index < len(values)]
    several = isinstance(results, tuple)

    def repeat(values: Sequence[Any], addresses: list[int]) -> Any:
        frame, sources = new_frame(), [*values]
        for allocate in allocators:
            sources.append(result := allocate())
            addresses.append(result.data_ptr())
        for name, index, offset in places:
            setattr(frame, name, addresses[index] + offset)
        if planned.may_overlap(frame):
            return _DECLINED
        planned.launch(frame)
        if overwrites.noted and written:
            overwrites.note([values[index] for index in written])
        sources.append(None)
        return tuple([sources[pick] for pick in picks]) if several else sources[picks[0]]

    return repeat
