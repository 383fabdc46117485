"""Which memory `write` or `copy` gave keys that require a gradient, and so cut off from their graph.

The mark is on the storage, so it holds for every view. Under torch.compile it is set twice: on the tracer's storage,
for the rest of that graph, whose buffers may be copies when it runs; and on the real one, for other graphs.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from keysieve.runtime.operation import define, define_traced
from keysieve.runtime.refusal import refusal

_MARKED: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class _Process:
    has_dropped = False  # spares the others a search. torch.compile guards on it.


process = _Process()


def _is_marked(buffers: Sequence[Tensor]) -> bool:
    return any(buffer.untyped_storage() in _MARKED for buffer in buffers)


def _mark(buffers: Sequence[Tensor]) -> None:
    _MARKED.update(buffer.untyped_storage() for buffer in buffers)


def _run_mark(slots: Tensor, buffers: Sequence[Tensor]) -> Tensor:
    _mark(buffers)
    return slots.clone()


def _trace_mark(slots: Tensor, buffers: Sequence[Tensor]) -> Tensor:
    _mark(buffers)
    marked: Tensor = _RUN_MARK(slots, buffers)
    return marked


def _verdict(buffers: Sequence[Tensor]) -> Tensor:
    return torch.full((), _is_marked(buffers), device="cpu")


def _trace_verdict(buffers: Sequence[Tensor]) -> Tensor:
    verdict: Tensor = _verdict(buffers) if _is_marked(buffers) else _RUN_VERDICT(buffers)
    return verdict


_MARK, _VERDICT = "(Tensor slots, Tensor[] buffers) -> Tensor", "(Tensor[] buffers) -> Tensor"
_RUN_MARK = define("mark_dropped", _MARK, _run_mark, lambda slots, _: torch.empty_like(slots))
_RUN_VERDICT = define("was_dropped", _VERDICT, _verdict, lambda _: torch.empty((), dtype=torch.bool, device="cpu"))
_TRACE_MARK = define_traced("trace_mark_dropped", _MARK, _trace_mark)
_TRACE_VERDICT = define_traced("trace_was_dropped", _VERDICT, _trace_verdict)


def mark(slots: Tensor, buffers: Sequence[Tensor]) -> Tensor:
    """Returns the slots for the write to take, which keeps the mark in a compiled graph."""
    process.has_dropped = True
    if is_compiling():
        slots = _TRACE_MARK(slots, list(buffers))
    else:
        _mark(buffers)
    return slots


def verdict(buffers: Sequence[Tensor]) -> Tensor | None:
    """For a `refusal`. Outside torch.compile the caller has already asked `may_be_marked`."""
    return _TRACE_VERDICT(list(buffers)) if is_compiling() else None


def may_be_marked(buffers: Sequence[Tensor]) -> bool:
    """A compiled graph finds out later, by its `verdict`."""
    return process.has_dropped and (is_compiling() or _is_marked(buffers))


def refuse(
    operation: str, name: str, buffers: Sequence[Tensor], results: tuple[Tensor, ...], inputs: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The `results` that `operation` found from `inputs`, among which are the `buffers` of the cache `name`."""
    if not (torch.is_grad_enabled() and may_be_marked(buffers)):
        return results
    message = (
        f"{operation} has no gradient for the keys that write or copy stored in {name}; "
        "make a cache that views the keys themselves, or write them detached into a new one"
    )
    zero = refusal(message, inputs, results[0].device, verdict(buffers))
    return tuple([result + zero for result in results])
