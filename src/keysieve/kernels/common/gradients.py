"""What the backward passes share. Their argument `grads` has a flat buffer for each gradient that is asked for."""

import math

import torch
from torch import Tensor

from keysieve.runtime import device as devices
from keysieve.runtime.signature import Arguments


def precision(device: torch.device) -> torch.dtype:
    return torch.float64 if devices.planned_for(device) is None else torch.float32


def gradient_buffer(args: Arguments, name: str) -> Tensor:
    """For a tensor argument's gradient, or scratch if that is not asked for."""
    like, flat = getattr(args, name), getattr(args.grads, name)
    buffer: Tensor = like.new_empty(like.shape) if flat is None else flat.view(like.shape)
    return buffer


def store_gradients(args: Arguments, **found: Tensor | None) -> None:
    """Those that are asked for. They may have any dtype, and any shape with their arguments' order."""
    for name, values in found.items():
        if values is not None and (flat := getattr(args.grads, name)) is not None:
            flat.view(values.shape).copy_(values)


def softmax_weights(logits: Tensor, lse: Tensor) -> Tensor:
    """Softmax weights. In an empty softmax they are 0."""
    return (logits - lse.masked_fill(lse == -math.inf, 0)).exp_()


def sinks_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key whose value is 0. `delta` [rows, heads] is d_out · out - d_lse."""
    weights = softmax_weights(sinks.to(delta.dtype), lse)
    return -(weights * delta).where(weights != 0, 0).sum(0)
