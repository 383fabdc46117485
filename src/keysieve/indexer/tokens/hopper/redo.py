"""Hands the rows whose gate proved wrong to redo.cu."""

import functools
from pathlib import Path

from torch import Tensor

from keysieve.checks import MAX_K
from keysieve.indexer.tokens.hopper import launch as scorer
from keysieve.indexer.tokens.hopper.plan import Tiling
from keysieve.results import Selection
from keysieve.runtime import launcher
from keysieve.runtime.compiler import Program, prefixed
from keysieve.runtime.device import Gpu
from keysieve.runtime.sizes import ceil_div
from keysieve.selection import launch as selector
from keysieve.selection.plan import MAX_THREADS, TopkPlan, longest_list

_SOURCE = Path(__file__).with_name("redo.cu")
_FIELDS = scorer.FIELDS + ceil_div(selector.FIELDS, 8) * 8
_PLAN = TopkPlan(MAX_THREADS, longest_list(MAX_K), cluster=8, sample_vectors=4)


def clusters_at_once(gpu: Gpu) -> int:
    """A cluster lies within one GPC, which leaves some SMs over."""
    return max(1, gpu.multiprocessors // _PLAN.cluster - 2)


@functools.cache
def redo_kernel(heads: int, scoring: scorer.Variant, selecting: selector.TopkVariant) -> launcher.Kernel:
    tiling = Tiling(heads, 1, False)
    defines = {
        **scorer.score_defines(tiling, scoring),
        **selector.topk_defines(_PLAN, selecting, "redo", tiling.shared_bytes),
        "PARAM_BYTES": 8 * _FIELDS,
    }
    program = Program(_SOURCE, "keysieve_redo", prefixed(defines), borrows=(selector.SOURCE.parent,))
    shared_bytes = tiling.shared_bytes + _PLAN.shared_bytes(MAX_K)
    return launcher.Kernel(program, _FIELDS, _PLAN.threads, shared_bytes, _PLAN.cluster, dependent=True)


def launch_redo(rows: scorer.Rows, lines: Tensor, requests: Tensor, lengths: Tensor, k: int, out: Selection) -> None:
    """Selects for the rows whose `lengths` are not 0; they must exceed a top-k tile. Each line gets a cluster."""
    table, page_size = rows.batch.page_table, rows.cache.page_size
    call = selector.TopkCall(
        _PLAN, lines, k, out, lengths=lengths, page_table=table, page_size=page_size, requests=requests
    )
    kernel = redo_kernel(rows.q.shape[1], rows.variant("redo"), call.variant)
    fields = scorer.score_fields(rows, lines) + call.fields
    padded = fields + (0,) * (_FIELDS - len(fields))
    launcher.launch(kernel, lines.device, len(lines) * _PLAN.cluster, kernel.max_shared_bytes, padded)
    call.copy_back()
