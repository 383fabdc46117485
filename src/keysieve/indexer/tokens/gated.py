"""Selecting without a score matrix: sample each row, keep only what reaches a gate, and redo the rows that it fails."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from keysieve.indexer.scratch import ALLOCATOR_SLACK, rows_that_fit, scratch_width
from keysieve.indexer.tokens.hopper.launch import Rows, launch_hopper
from keysieve.indexer.tokens.hopper.plan import SAMPLE_STRIDE, gate_rank
from keysieve.results import Selection
from keysieve.runtime.device import Gpu
from keysieve.selection.launch import launch_topk
from keysieve.selection.outputs import rows_of
from keysieve.selection.plan import plan_listed, plan_topk

# Below these, the score matrix measures faster.
MIN_ROWS_PER_REQUEST, MIN_KEYS, MIN_SCORES = 16, 1 << 18, 1 << 26


@dataclass(frozen=True)
class GatedPlan:
    """A pass takes `rows` rows. Its samples, its candidates and then the scores of `redone` rows share one buffer."""

    rows: int
    redone: int
    rank: int
    room: int
    width: int
    floats: int


@functools.lru_cache(maxsize=4096)
def plan_gated(
    rows: int, rows_per_request: int, capacity: int, k: int, query_bytes: int, scratch_bytes: int
) -> GatedPlan | None:
    """None where gating does not pay."""
    if rows_per_request < MIN_ROWS_PER_REQUEST or capacity < MIN_KEYS or rows * capacity < MIN_SCORES:
        return None
    rank, width = gate_rank(k), scratch_width(capacity)
    room = min(plan_listed(k).survivors, 2 * SAMPLE_STRIDE * max(rank, 32))
    shared, own = max(2 * room, 4 + scratch_width(capacity // SAMPLE_STRIDE)), query_bytes + 4 * rank + 12
    if scratch_bytes < 2 * (4 * max(width, shared) + own + ALLOCATOR_SLACK):
        return None
    step = rows_that_fit(rows, 4 * shared + own, capacity, scratch_bytes)
    spare = scratch_bytes - step * own
    if spare < 4 * width + ALLOCATOR_SLACK:
        return None
    redone = rows_that_fit(step, 4 * width, capacity, spare)
    return GatedPlan(step, redone, rank, room, shared, max(step * shared, redone * width))


def select_gated(gpu: Gpu, plan: GatedPlan, rows: Rows, k: int, out: Selection) -> None:
    """Takes 1 to `plan.rows` rows, and writes their positions and slots."""
    (count, _, _), device, table, page_size = rows.q.shape, rows.q.device, rows.batch.page_table, rows.cache.page_size
    capacity = rows.batch.capacity(page_size)
    scratch = torch.empty(plan.floats, dtype=torch.float32, device=device)
    gates = torch.empty(count, plan.rank, dtype=torch.float32, device=device)
    per_row = torch.empty(3, count, dtype=torch.int32, device=device)
    requests, lengths, to_redo = per_row.unbind()

    def lines(number: int, width: int) -> Tensor:
        return scratch[: number * width].view(number, width)

    entries = lines(count, plan.width)
    lists, samples = entries[:, : 2 * plan.room], entries[:, 4 : 4 + capacity // SAMPLE_STRIDE]
    score = functools.partial(launch_hopper, gpu, rows, skip_up_to=k, found=per_row, candidates=lists.view(torch.int64))
    select = functools.partial(launch_topk, page_table=table, page_size=page_size)

    score("sample", samples)
    best = Selection(None, None, gates)
    launch_topk(plan_topk(gpu, count, samples.shape[1], plan.rank), samples, plan.rank, best, lengths=lengths)
    score("gated", None, gates=gates)
    select(plan_listed(k), lists, k, out, lengths=lengths, requests=requests, to_redo=to_redo)

    # `to_redo` now holds the length of each row whose gate failed, and 0 for the others.
    for first in range(0, count, plan.redone):
        part = slice(first, first + plan.redone)
        some = rows._replace(q=rows.q[part], weights=rows.weights[part], offset=rows.offset + first)
        scores = lines(len(some.q), scratch_width(capacity))
        launch_hopper(gpu, some, "all", scores, wanted=to_redo[part])
        redo = replace(plan_topk(gpu, len(scores), capacity, k), outliers=None)
        select(redo, scores, k, rows_of(out, part), lengths=to_redo[part], requests=requests[part], only_nonempty=True)
