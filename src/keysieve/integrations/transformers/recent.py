"""The last few tokens of each sequence, which a window or an unfinished pool needs in the next call."""

from typing import NamedTuple

import torch
from torch import Tensor

from keysieve.integrations.transformers.cache import take
from keysieve.integrations.transformers.call import Call
from keysieve.runtime.sizes import ceil_div


def after_recent(call: Call, name: str, new: Tensor, keep: int) -> Tensor:
    """The real tokens of `new`, after the `keep` before them, which the cache holds and is brought up to date with.

    Position p of a sequence is at `keep + p - step.before`. Whatever lies outside its real tokens is zero.
    """
    step, layer, (sequences, tokens, dim) = call.step, call.layer, new.shape
    held, real = keep + layer.spare, step.positions >= 0
    joined = new.new_zeros(sequences, held + tokens, dim)
    if name in layer.tensors:
        joined[:, :held] = layer.tensors[name]
    joined[:, held:] = take(new.masked_fill(~real[..., None], 0), step.real_first)
    column = torch.arange(layer.spare - layer.spare_after(tokens), held, device=new.device)
    layer.keep(name, take(joined.detach(), (real.sum(1, keepdim=True) + column).clamp(min=0)))
    return joined[:, layer.spare :]


class Pools(NamedTuple):
    """The pools of `size` tokens that the new ones may complete, each as [batch, n] or [batch, 1]."""

    size: int
    numbers: Tensor  # within their sequences
    finished: Tensor  # the same, with -1 for those that are not
    before: Tensor  # as a `Step`'s
    sequences: Tensor | None

    def members(self, call: Call, joined: Tensor, back: int = 0) -> Tensor:
        """From `after_recent`'s result, their tokens or those of the pools `back` before, as [batch, n, size, dim]."""
        keep = joined.shape[1] - call.hidden.shape[1]
        first = keep + (self.numbers - back) * self.size - self.before
        index = first[..., None] + torch.arange(self.size, device=first.device)
        return take(joined, index.clamp(0, joined.shape[1] - 1))


def touched_pools(call: Call, size: int) -> Pools:
    step, count = call.step, ceil_div(call.hidden.shape[1], size)
    if (sequences := step.sequences()) is None:
        numbers = step.before // size + torch.arange(count, device=call.hidden.device)
        done = (numbers + 1) * size <= step.positions.amax(1, keepdim=True) + 1
        return Pools(size, numbers, torch.where(done, numbers, -1), step.before, None)
    ends = (step.positions % size == size - 1) & (step.positions >= 0)
    last = ends.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, :count]
    positions, done, before, sequences = (one.gather(1, last) for one in (step.positions, ends, step.before, sequences))
    return Pools(size, positions // size, torch.where(done, positions // size, -1), before, sequences)
