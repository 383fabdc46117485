"""Results that have no gradient. Backward raises when it reaches one, so that it never leaves a term out silently."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keysieve.caches import dropped
from keysieve.caches.base import Cache
from keysieve.runtime.refusal import refusal

_OURS = "keysieve refusal"


def wanted(*inputs: object) -> bool:
    """Whether autograd would follow any of these tensors or caches. Anything else is ignored."""
    if torch.is_grad_enabled():
        for one in inputs:
            if one is not None and getattr(one, "requires_grad", False):
                return True
    return False


def refuse(operation: str, inputs: dict[str, Any], *results: Tensor, why: str = "") -> list[Tensor]:
    """Ties `results` to those of `inputs` that require a gradient. They keep their values."""
    names = " or ".join([name for name, one in inputs.items() if wanted(one)])
    if not torch.compiler.is_compiling():
        for result in results:
            _forget_earlier(result if result._base is None else result._base)
    message = f"{operation} has no gradient for {names}{why}; detach what needs none"
    tensors = _tensors_of(inputs)
    verdict = None if wanted(*tensors) else dropped.verdict(tensors)
    zero = refusal(message, tensors, results[0].device, verdict)
    return [_tied(result, zero) for result in results]


def refuse_if_written(operation: str, inputs: dict[str, Any], *results: Tensor) -> Sequence[Tensor]:
    """For an operation that has gradients, but not for keys that reached a cache through `write`."""
    for name, one in inputs.items():
        if isinstance(one, Cache):
            results = dropped.refuse(operation, name, one.buffers, results, _tensors_of(inputs))
    return results


def _tensors_of(inputs: dict[str, Any]) -> list[Tensor]:
    every = [part for one in inputs.values() for part in (one.buffers if isinstance(one, Cache) else (one,))]
    return [part for part in every if isinstance(part, Tensor)]


def _forget_earlier(memory: Tensor) -> None:
    """A buffer that each step of a loop writes would keep every step's graph."""
    if memory.grad_fn is not None and _OURS in memory.grad_fn.metadata:  # type: ignore[operator]
        memory.detach_()


def _tied(result: Tensor, zero: Tensor) -> Tensor:
    """In place where torch allows it, since a caller may go on with the buffer that it gave."""
    if torch.compiler.is_compiling():
        return result.add_(zero)
    try:
        result.add_(zero)
    except RuntimeError:  # such as one of `chunk`'s views, or an inference tensor
        return result + zero
    (result if result._base is None else result._base).grad_fn.metadata[_OURS] = True  # type: ignore[union-attr, index]
    return result
