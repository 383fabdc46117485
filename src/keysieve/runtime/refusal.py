"""A zero whose backward pass raises."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keysieve.runtime.operation import define

with torch.inference_mode(False):
    _ANCHOR = torch.zeros((), device="cpu", requires_grad=True)  # for keys that were written, and are no longer at hand


def _nothing(inputs: list[Tensor], device: torch.device, message: str, verdict: Tensor | None) -> Tensor:
    return torch.full((), -0.0, dtype=torch.float32, device=device)  # adding it changes no bit


def _raise(gradient: Tensor, message: str, verdict: Tensor | None) -> Tensor:
    if verdict is None or verdict:
        raise RuntimeError(message)
    return gradient.new_zeros(())


def _note(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.inputs, ctx.message = [(one.shape, one.dtype, one.device) for one in inputs[0]], inputs[2]
    ctx.save_for_backward(inputs[3])


def _backward(ctx: Any, gradient: Tensor) -> tuple[list[Tensor], None, None, None]:
    """An operator raises, since torch.compile traces this as it compiles the forward pass."""
    never = _RAISE(gradient, ctx.message, *ctx.saved_tensors)
    return [never.to(device, dtype).expand(shape) for shape, dtype, device in ctx.inputs], None, None, None


_RAISE = define(
    "no_gradient",
    "(Tensor gradient, str message, Tensor? verdict) -> Tensor",
    _raise,
    lambda one, *_: one.new_empty(()),
)
_NOTHING = define(
    "refusal",
    "(Tensor[] inputs, Device device, str message, Tensor? verdict) -> Tensor",
    _nothing,
    _nothing,
    _note,
    _backward,
)


def refusal(message: str, inputs: Sequence[Tensor], device: torch.device, verdict: Tensor | None = None) -> Tensor:
    """A zero that depends on `inputs`. A backward pass through any sum with it raises `message`.

    Args:
        verdict: a bool on the CPU. Unless it holds, the backward pass goes through.
    """
    zero: Tensor = _NOTHING([one for one in inputs if one.requires_grad] or [_ANCHOR], device, message, verdict)
    return zero
