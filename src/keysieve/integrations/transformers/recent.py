"""The last few tokens of each sequence, which a window or an unfinished pool needs in the next call."""

import torch
from torch import Tensor

from keysieve.integrations.transformers.forward import Call
from keysieve.runtime.sizes import ceil_div


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values` [sequences, n, dim] at `index` [sequences, ...]."""
    return values[torch.arange(len(values), device=values.device).view(-1, *[1] * (index.dim() - 1)), index]


def after_recent(call: Call, name: str, new: Tensor, keep: int) -> Tensor:
    """The real tokens of `new`, after the `keep` before them, which the cache holds and is brought up to date with.

    Position p of a sequence is at `keep + p - step.before`. Whatever lies outside its real tokens is zero.
    """
    step, (sequences, tokens, dim) = call.step, new.shape
    joined, real = new.new_zeros(sequences, keep + tokens, dim), step.positions >= 0
    if name in call.layer.tensors:
        joined[:, :keep] = call.layer.tensors[name]
    joined[:, keep:] = take(new.masked_fill(~real[..., None], 0), step.real_first)
    call.layer.keep(name, take(joined, real.sum(1, keepdim=True) + torch.arange(keep, device=new.device)))
    return joined


def touched_pools(call: Call, size: int) -> tuple[Tensor, Tensor]:
    """The pools of `size` tokens that the new ones may complete, and the same with -1 for those that they do not."""
    step = call.step
    pool = step.before // size + torch.arange(ceil_div(call.hidden.shape[1], size), device=call.hidden.device)
    return pool, torch.where((pool + 1) * size <= step.positions.amax(1, keepdim=True) + 1, pool, -1)


def members(call: Call, joined: Tensor, pool: Tensor, size: int) -> Tensor:
    """From `after_recent`'s result, the tokens of `pool` [sequences, n], as [sequences, n, size, dim]."""
    keep = joined.shape[1] - call.hidden.shape[1]
    position = pool[..., None] * size + torch.arange(size, device=pool.device)
    return take(joined, (keep + position - call.step.before[..., None]).clamp(max=joined.shape[1] - 1))
