"""The definition of `merge_states`, in fp64."""

import math

import torch
from torch import Tensor

from keysieve.results import AttentionState


def weigh(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Softmax weights over the last axis of [heads, n], and the log-sum-exp, with the sink in the denominator."""
    lse = logits.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double())
    return torch.where(logits == -math.inf, 0.0, (logits - lse[..., None]).exp()), lse


def merge_states(outs: Tensor, lses: Tensor, sinks: Tensor | None = None, base: float = math.e) -> AttentionState:
    """Weighs each part [splits, rows, heads, dim] by its share of the whole softmax."""
    empty = lses.isinf()
    weights, lse = weigh(torch.where(empty, -math.inf, lses.double() * math.log(base)).movedim(0, -1), sinks)
    values = torch.where(empty[..., None], 0.0, outs.double())
    return AttentionState((weights.movedim(-1, 0)[..., None] * values).sum(0), lse)
