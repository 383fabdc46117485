"""Selecting in scratch that does not grow with the capacity.

Each row has a line. If its live scores fit, they go there. If not, it is sampled, only the keys that pass the sample's
gate go there, and it is redone should that gate prove wrong.
"""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from keysieve.checks import MAX_K
from keysieve.indexer.scratch import ALLOCATOR_SLACK, rows_that_fit, scratch_width
from keysieve.indexer.tokens.hopper import redo
from keysieve.indexer.tokens.hopper.launch import Gates, Rows, launch_hopper
from keysieve.indexer.tokens.hopper.plan import SAMPLE_STRIDE, gate_rank
from keysieve.indexer.tokens.plan import rows_per_pass
from keysieve.results import Selection
from keysieve.runtime.device import Gpu
from keysieve.runtime.sizes import ceil_div
from keysieve.selection.launch import Lists, TopkCall
from keysieve.selection.plan import longest_list, plan_listed, plan_topk

# Gating is for capacities from MIN_KEYS whose score matrix would take MIN_PASSES or more.
MIN_KEYS, MIN_PASSES = 1 << 17, 2
# A gate costs time on rows shorter than MIN_LINE, and saves it on rows longer than MAX_LINE.
MIN_LINE, MAX_LINE = 28 << 10, 96 << 10
_SPARE_FLOATS = 1 << 20  # torch may round each large tensor up by 1 MiB


@dataclass(frozen=True)
class GatedPlan:
    """A pass takes `rows` rows, with a line of `line` floats each. Then `redone` lines of the capacity reuse those."""

    rows: int
    line: int
    redone: int
    rank: int
    room: int


@functools.lru_cache(maxsize=4096)
def plan_gated(gpu: Gpu, rows: int, capacity: int, k: int, query_bytes: int, scratch_bytes: int) -> GatedPlan | None:
    """None where gating does not pay."""
    if capacity < MIN_KEYS or ceil_div(rows, rows_per_pass(rows, capacity, query_bytes, scratch_bytes)) < MIN_PASSES:
        return None
    room, width = longest_list(k), scratch_width(capacity)
    rank = gate_rank(k, room)
    least = max(MIN_LINE, 2 * room, longest_list(MAX_K), 4 + scratch_width(capacity // SAMPLE_STRIDE))
    own = query_bytes + 8 * rank + 12
    if scratch_bytes < 4 * least + own + ALLOCATOR_SLACK:
        return None
    step = rows_that_fit(rows, 4 * least + own, capacity, scratch_bytes)
    floats = (scratch_bytes - ALLOCATOR_SLACK - step * own) // 4
    redone = min(floats // width, step, redo.clusters_at_once(gpu))
    line = max(least, min(MAX_LINE, width, (floats - _SPARE_FLOATS) // step // 4 * 4))
    return GatedPlan(step, line, redone, rank, room) if redone else None


def select_gated(
    gpu: Gpu, plan: GatedPlan, rows: Rows, k: int, hint: Tensor | None, hint_shift: int | Tensor, out: Selection
) -> None:
    """Takes 1 to `plan.rows` rows."""
    (count, _, _), device, table, page_size = rows.q.shape, rows.q.device, rows.batch.page_table, rows.cache.page_size
    capacity = rows.batch.capacity(page_size)
    width = scratch_width(capacity)
    scratch = torch.empty(max(plan.rows * plan.line, plan.redone * width), dtype=torch.float32, device=device)
    strata, best = torch.empty(2, count, plan.rank, dtype=torch.int32, device=device)
    per_row = torch.empty(3, count, dtype=torch.int32, device=device)
    requests, lengths, to_redo = per_row.unbind()
    lines = scratch[: count * plan.line].view(count, plan.line)
    gates = Gates(best.view(torch.float32), strata, lines, plan.room)

    samples = lines[:, 4 : 4 + capacity // SAMPLE_STRIDE]  # behind the list's count
    launch_hopper(gpu, rows, "sample", samples, skip_up_to=plan.line, found=per_row, gates=gates)
    among_samples = replace(plan_topk(gpu, count, samples.shape[1], plan.rank), release_early=True)
    TopkCall(among_samples, samples, plan.rank, Selection(strata, None, gates.samples), lengths=lengths).run()

    launch_hopper(gpu, rows, "gated", None, skip_up_to=k if out.scores is None else 0, found=per_row, gates=gates)
    TopkCall(
        plan_listed(gpu, count, plan.line, k, hint is not None), lines, k, out,
        lengths=lengths, page_table=table, page_size=page_size, requests=requests,
        hint=hint, hint_shift=hint_shift, lists=Lists(plan.room, to_redo),
    ).run()  # fmt: skip
    redo.launch_redo(rows, scratch[: plan.redone * width].view(plan.redone, width), requests, to_redo, k, out)
