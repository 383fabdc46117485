"""Hands one top-k call to kernel.cu."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from keysieve.checks import MAX_K, MAX_KEYS, MAX_SLOTS
from keysieve.results import Selection
from keysieve.runtime import launcher
from keysieve.runtime.compiler import Program
from keysieve.runtime.fields import matrix
from keysieve.runtime.sizes import ceil_div
from keysieve.selection.plan import HINT_FROM_LENGTH_PER_K, TopkPlan

_SOURCE = Path(__file__).with_name("kernel.cu")
_FORMATS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_FIELDS = 41


@functools.cache
def topk_kernel(
    plan: TopkPlan,
    dtype: torch.dtype,
    outputs: tuple[bool, ...],
    wide_table: bool,
    plain_rows: bool,
    share: str = "all",
) -> launcher.Kernel:
    """`outputs` says which of positions, slots and scores this variant writes, and `share` which rows it takes."""
    defines: dict[str, int | str] = {
        "FORMAT": _FORMATS[dtype],
        "THREADS": plan.threads,
        "BLOCKS_PER_SM": min(16, plan.threads_per_sm // plan.threads),
        "CLUSTER": plan.cluster,
        "SHARE": share,
        "LIST": plan.survivors,
        "SAMPLE": plan.sample_vectors,
        "GUESS": int(plan.guess),
        "PLAIN_ROWS": int(plain_rows),
        "HINTED": int(plan.hinted),
        "HINT_FROM_LENGTH_PER_K": HINT_FROM_LENGTH_PER_K,
        "EVICT_FIRST": int(plan.evict_first),
        "DEPENDENT_LAUNCH": int(plan.dependent),
        "PAGE_ID": "i64" if wide_table else "int",
        "SHARED_BYTES": plan.fixed_shared_bytes,
        "PARAM_BYTES": 8 * _FIELDS,
        **{name: int(wanted) for name, wanted in zip(("POSITIONS", "SLOTS", "SCORES"), outputs, strict=True)},
    }
    program = Program(_SOURCE, "keysieve_topk", tuple((f"KS_{name}", value) for name, value in defines.items()))
    return launcher.Kernel(program, _FIELDS, plan.threads, plan.shared_bytes(MAX_K), plan.cluster, plan.dependent)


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


def launch_topk(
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
    to_redo: Tensor | None = None,
    only_nonempty: bool = False,
) -> None:
    """Takes checked arguments with at least one row. With `to_redo`, `scores` holds the lists of listed.cuh."""
    rows, width = len(scores), scores.shape[1] if to_redo is None else MAX_KEYS
    scores = _dense(scores)
    table = None if page_table is None else _dense(page_table)
    capacity = width if table is None else min(width, table.shape[1] * page_size if len(table) else 0)
    hint = _dense(hint.int()) if plan.hinted and hint is not None else None
    hint_lines = 0 if hint is None else hint.shape[0]
    by_request = requests is not None and hint_lines != rows
    shifts, shift = (hint_shift, 0) if isinstance(hint_shift, Tensor) else (None, hint_shift)
    targets = [None if buffer is None else _dense(buffer) for buffer in out]  # copies, so unwritten rows keep theirs

    outliers, outlier_fields = plan.outliers, (0, 0, 0)
    if outliers is not None:
        limit = torch.empty(1, dtype=torch.int32, device=scores.device)
        outlier_fields = (limit.data_ptr(), outliers.floor, outliers.divisor)

    fields = (
        *matrix(scores), *matrix(table), *matrix(hint),
        *matrix(targets[0]), *matrix(targets[1]), *matrix(targets[2]),
        *_per_row(lengths), *_per_row(starts), *_per_row(requests), *_per_row(shifts),
        *((0, 0) if to_redo is None else (to_redo.data_ptr(), scores.shape[1] // 2)),
        *outlier_fields, rows, width, k, capacity, 0 if table is None else table.shape[0],
        page_size, MAX_SLOTS // page_size - 1, *page_divider(page_size),
        hint_lines, shift % (1 << 32), 0 if by_request else ceil_div(rows, max(hint_lines, 1)),
    )  # fmt: skip
    wide_table = table is not None and table.dtype == torch.int64
    plain_rows = starts is None and all(given is None or given.dtype == torch.int32 for given in (lengths, requests))
    variant = (scores.dtype, tuple(buffer is not None for buffer in out), wide_table, plain_rows)
    launches = (
        [(plan, "listed" if to_redo is not None else "nonempty" if only_nonempty else "all", rows)]
        if outliers is None
        else [(outliers.plan, "outliers", outliers.clusters), (plan, "others", rows)]
    )
    for one, share, teams in launches:
        launcher.launch(
            topk_kernel(one, *variant, share), scores.device, teams * one.cluster, one.shared_bytes(k), fields
        )
    for buffer, target in zip(out, targets, strict=True):
        if buffer is not None and target is not None and target is not buffer:
            buffer.copy_(target)
