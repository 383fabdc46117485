"""Which rank holds a key, and which keys a row sees on all ranks together."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from keysieve.batch.host import Batch, check_batch, check_extent
from keysieve.batch.packed import PackedBatch
from keysieve.batch.rows import seen_by
from keysieve.errors import UnsupportedValue
from keysieve.runtime.device import is_capturing


@dataclass(frozen=True)
class Deal:
    """How items (keys or blocks) are dealt to the ranks, `page` at a time."""

    page: int
    rank: int
    ranks: int

    @classmethod
    def of(cls, group: Any, page: int) -> "Deal":
        check_group(group)
        return cls(page, dist.get_rank(group), dist.get_world_size(group))

    def held_among(self, count: Tensor) -> Tensor:
        """How many of the first `count` items this rank holds."""
        rounds, rest = count // (self.page * self.ranks), count % (self.page * self.ranks)
        return rounds * self.page + (rest - self.rank * self.page).clamp(0, self.page)

    def to_global(self, own: Tensor) -> Tensor:
        return torch.where(own < 0, -1, (own // self.page * self.ranks + self.rank) * self.page + own % self.page)

    def to_own(self, items: Tensor) -> Tensor:
        """-1 for padding, and for what other ranks hold."""
        page = items // self.page
        return torch.where(
            (items >= 0) & (page % self.ranks == self.rank), page // self.ranks * self.page + items % self.page, -1
        )


def check_group(group: Any) -> None:
    if not dist.is_initialized():
        raise ValueError("there is no process group; call torch.distributed.init_process_group first")
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"group does not hold this process, rank {dist.get_rank()}; only its members make the call")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is a {type(group).__name__}; it takes a process group, or None")


def gathered(values: Tensor, group: Any) -> Tensor:
    """[ranks, ...]."""
    everyones = values.new_empty(dist.get_world_size(group), *values.shape)
    if values.numel():
        dist.all_gather(list(everyones.unbind()), values.contiguous(), group)
    return everyones


def _whole_capacity(batch: Batch, page_size: int, group: Any, agreed: dict[str, int]) -> Tensor:
    """The keys before the first page that no rank's table has. Ranks that differ in `agreed` are all refused.

    Reading the others' values waits for the device, so a graph that is being captured leaves that out.
    """
    table = batch.page_table
    mine = [table.new_full((), value, dtype=torch.int64) for value in (table.shape[1], *agreed.values())]
    widths, *others = gathered(torch.stack(mine), group).unbind(1)
    if not is_capturing(table):
        for name, values in zip(agreed, torch.stack(others).tolist(), strict=True):
            if len(set(values)) > 1:
                raise ValueError(f"{name} is {values} on the ranks; it takes the same on all")
    return (widths * len(widths) + torch.arange(len(widths), device=table.device)).min() * page_size


def rows_of(batch: Batch, q: Tensor, page_size: int, group: Any, **agreed: int) -> tuple[Tensor, Tensor]:
    """Each row's request, and the keys that it sees on all ranks together."""
    if isinstance(batch, PackedBatch):
        raise UnsupportedValue("batch is a Batch.packed; it takes this rank's own page table. Gather the keys instead")
    check_batch(batch, q)
    check_extent(len(q), batch.requests, batch.query_starts is not None, batch.capacity(page_size))
    shared = {"cache's page size": page_size, "q's rows": len(q), "q's heads": q.shape[1], **agreed}
    capacity = _whole_capacity(batch, page_size, group, shared | {"batch.compression": batch.compression})
    return seen_by(batch, len(q), capacity)


def own_batch(batch: Batch, keys: Deal, seen: Tensor) -> Batch:
    visible = keys.held_among(seen).int()
    return Batch(batch.page_table, batch.lengths, batch.query_starts, max_queries=batch.max_queries, visible=visible)
