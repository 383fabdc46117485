"""The gradients of `merge_states`."""

import math

import torch

from keysieve.kernels.common.gradients import (
    gradient_buffer,
    precision,
    sinks_gradient,
    softmax_weights,
    store_gradients,
)
from keysieve.runtime.signature import Arguments


def merge_backward(args: Arguments) -> None:
    outs, lses, sinks, base, (_, lse), (d_out, d_lse), _ = args
    dtype, empty, d_outs = precision(outs.device), lses.isinf(), gradient_buffer(args, "outs")
    weights = softmax_weights((lses.to(dtype) * math.log(base)).masked_fill(empty, -math.inf), lse)
    d_weights = torch.empty_like(weights)
    for part, values in enumerate(outs):
        d_weights[part] = (values.to(dtype) * d_out).sum(2).masked_fill(empty[part], 0)
        d_outs[part] = (weights[part, ..., None] * d_out).masked_fill_(empty[part, ..., None], 0)
    delta = (weights * d_weights).sum(0) - d_lse
    store_gradients(args, lses=(math.log(base) * weights * (d_weights - delta)).masked_fill(empty, 0))
    if sinks is not None:
        store_gradients(args, sinks=sinks_gradient(sinks, lse, delta))
