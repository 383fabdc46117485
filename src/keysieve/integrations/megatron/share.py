"""Dividing the indexer's work among tensor-parallel ranks.

They all have the same rows and index tensors, and some of attention's heads. Each takes every n-th row instead, with
all the heads, so the selection and the loss cost it an n-th of the time.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from keysieve.errors import UnsupportedValue


class Share:
    """This rank's among `group`'s, or without one all of `rows`. Tensors have rows on their first axis."""

    def __init__(self, group: Any, rows: int) -> None:
        self._group, self._ranks = group, 1 if group is None else group.size()
        if rows % self._ranks:
            raise UnsupportedValue(f"the rows do not divide among {self._ranks} tensor-parallel ranks")
        self.rows = slice(0 if group is None else group.rank(), None, self._ranks)

    def replicated(self, x: Tensor) -> Tensor:
        """A tensor that all ranks have. Each gets the whole of its gradient, as it would without a share."""
        from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

        return x if self._ranks == 1 else copy_to_tensor_model_parallel_region(x, self._group)

    def total(self, loss: Tensor) -> Tensor:
        from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region

        return loss if self._ranks == 1 else reduce_from_tensor_model_parallel_region(loss, self._group)

    def with_all_heads(self, x: Tensor) -> Tensor:
        """Its rows of [rows, batch, heads, ...], without a gradient."""
        if self._ranks == 1:
            return x.detach()
        sent = x.detach().unflatten(0, (-1, self._ranks)).transpose(0, 1).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._group)
        return received.movedim(0, 2).flatten(2, 3)

    def with_all_rows(self, positions: Tensor) -> Tensor:
        """Here the rows are the second axis, of [batch, rows, k]."""
        if self._ranks == 1:
            return positions
        every = positions.new_empty(self._ranks * len(positions), *positions.shape[1:])
        dist.all_gather_into_tensor(every, positions.contiguous(), group=self._group)
        return torch.unflatten(every, 0, (self._ranks, -1)).movedim(0, 2).flatten(1, 2)
