"""Hands one top-k call to kernel.cu."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from keysieve.checks import MAX_K, MAX_KEYS, MAX_SLOTS
from keysieve.results import Selection
from keysieve.runtime import launcher
from keysieve.runtime.compiler import Program, prefixed
from keysieve.runtime.fields import matrix
from keysieve.runtime.sizes import ceil_div
from keysieve.selection.plan import HINT_FROM_LENGTH_PER_K, TopkPlan

SOURCE = Path(__file__).with_name("kernel.cu")
FIELDS = 42
_FORMATS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class TopkVariant(NamedTuple):
    """What a call's tensors fix at compile time. `outputs` says which of positions, slots and scores it writes."""

    dtype: torch.dtype = torch.float32
    outputs: tuple[bool, ...] = (True, True, False)
    wide_table: bool = False
    plain_rows: bool = True


def topk_defines(plan: TopkPlan, variant: TopkVariant, share: str, shared_offset: int = 0) -> dict[str, int | str]:
    """`share` says which rows the launch takes."""
    written = zip(("POSITIONS", "SLOTS", "SCORES"), variant.outputs, strict=True)
    return {
        "FORMAT": _FORMATS[variant.dtype],
        "THREADS": plan.threads,
        "CLUSTER": plan.cluster,
        "SHARE": share,
        "LIST": plan.survivors,
        "SAMPLE": plan.sample_vectors,
        "GUESS": int(plan.guess),
        "PLAIN_ROWS": int(variant.plain_rows),
        "HINTED": int(plan.hinted),
        "HINT_FROM_LENGTH_PER_K": HINT_FROM_LENGTH_PER_K,
        "EVICT_FIRST": int(plan.evict_first),
        "PDL": int(plan.dependent),
        "RELEASE_EARLY": int(plan.release_early),
        "PAGE_ID": "i64" if variant.wide_table else "int",
        "SELECTOR_BYTES": plan.fixed_shared_bytes,
        "SELECTOR_AT": shared_offset,
        **{name: int(wanted) for name, wanted in written},
    }


@functools.cache
def topk_kernel(plan: TopkPlan, variant: TopkVariant, share: str = "all") -> launcher.Kernel:
    launch = {"BLOCKS_PER_SM": min(16, plan.threads_per_sm // plan.threads), "PARAM_BYTES": 8 * FIELDS}
    program = Program(SOURCE, "keysieve_topk", prefixed(topk_defines(plan, variant, share) | launch))
    return launcher.Kernel(program, FIELDS, plan.threads, plan.shared_bytes(MAX_K), plan.cluster, plan.dependent)


def page_divider(page_size: int) -> tuple[int, int]:
    """(m, s) such that `position // page_size == (position << 10) * m >> 32 + s` below position 2**22."""
    page_size = min(page_size, 1 << 22)
    shift = (page_size - 1).bit_length()
    return ceil_div(1 << (22 + shift), page_size), shift


def _dense(values: Tensor) -> Tensor:
    return values if values.stride(1) == 1 else values.contiguous()


def _per_row(values: Tensor | None) -> tuple[int, int, int]:
    if values is None:
        return 0, 0, 0
    size = values.element_size()
    return values.data_ptr(), values.stride(0) * size, size == 8


class Lists(NamedTuple):
    """Says that rows longer than the scores' width come as the lists of listed.cuh, with `room` entries."""

    room: int
    to_redo: Tensor


class TopkCall:
    """Checked arguments with at least one row, as the `Params` of config.cuh."""

    def __init__(
        self,
        plan: TopkPlan,
        scores: Tensor,
        k: int,
        out: Selection,
        *,
        lengths: Tensor | None = None,
        starts: Tensor | None = None,
        page_table: Tensor | None = None,
        page_size: int = 1,
        requests: Tensor | None = None,
        hint: Tensor | None = None,
        hint_shift: int | Tensor = 0,
        lists: Lists | None = None,
    ) -> None:
        rows, width = (scores if lengths is None else lengths).shape[0], MAX_KEYS if lists else scores.shape[1]
        scores = _dense(scores)
        table = None if page_table is None else _dense(page_table)
        capacity = width if table is None else min(width, table.shape[1] * page_size if len(table) else 0)
        hint = _dense(hint.int()) if plan.hinted and hint is not None else None
        hint_lines = 0 if hint is None else hint.shape[0]
        by_request = requests is not None and hint_lines != rows
        shifts, shift = (hint_shift, 0) if isinstance(hint_shift, Tensor) else (None, hint_shift)
        targets = [None if buffer is None else _dense(buffer) for buffer in out]  # copies: unwritten rows keep theirs

        limit, outlier_fields = None, (0, 0, 0)
        if plan.outliers is not None:
            limit = torch.empty(1, dtype=torch.int32, device=scores.device)
            outlier_fields = (limit.data_ptr(), plan.outliers.floor, plan.outliers.divisor)

        self.fields = (
            *matrix(scores), *matrix(table), *matrix(hint),
            *matrix(targets[0]), *matrix(targets[1]), *matrix(targets[2]),
            *_per_row(lengths), *_per_row(starts), *_per_row(requests), *_per_row(shifts),
            *((lists.to_redo.data_ptr(), lists.room, scores.shape[1]) if lists else (0, 0, 0)),
            *outlier_fields, rows, width, k, capacity, 0 if table is None else table.shape[0],
            page_size, MAX_SLOTS // page_size - 1, *page_divider(page_size),
            hint_lines, shift % (1 << 32), 0 if by_request else ceil_div(rows, max(hint_lines, 1)),
        )  # fmt: skip
        wide_table = table is not None and table.dtype == torch.int64
        plain = starts is None and all(given is None or given.dtype == torch.int32 for given in (lengths, requests))
        self.variant = TopkVariant(scores.dtype, tuple(buffer is not None for buffer in out), wide_table, plain)
        self.plan, self.rows, self.k, self.device = plan, rows, k, scores.device
        self._share = "gated" if lists else "others" if plan.outliers else "all"
        self._out, self._targets = out, targets
        self._pointed_to = (scores, table, hint, limit)

    def run(self) -> None:
        if outliers := self.plan.outliers:
            self._launch(outliers.plan, "outliers", outliers.clusters)
        self._launch(self.plan, self._share, self.rows)
        self.copy_back()

    def _launch(self, plan: TopkPlan, share: str, teams: int) -> None:
        kernel = topk_kernel(plan, self.variant, share)
        launcher.launch(kernel, self.device, teams * plan.cluster, plan.shared_bytes(self.k), self.fields)

    def copy_back(self) -> None:
        """Hands the results to the buffers that the kernel could not write in place."""
        for buffer, target in zip(self._out, self._targets, strict=True):
            if buffer is not None and target is not None and target is not buffer:
                buffer.copy_(target)
