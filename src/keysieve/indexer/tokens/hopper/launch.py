"""Hands one run of rows to kernel.cu."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve.batch import Batch, batch_fields, batch_tensors, rows_per_request
from keysieve.caches.index import PACKED_WIDTH, IndexCache
from keysieve.caches.packed import LAYOUTS
from keysieve.indexer.tokens.hopper.plan import HEADS, KEYS, SAMPLE_STRIDE, THREADS, Tiling, plan_hopper
from keysieve.runtime import fields, launcher
from keysieve.runtime.compiler import Program, prefixed
from keysieve.runtime.device import Gpu

_SOURCE = Path(__file__).with_name("kernel.cu")
FIELDS = 80  # a multiple of 8, as the tensor map is aligned to 64 bytes


def serves(gpu: Gpu | None, cache: IndexCache, heads: int) -> bool:
    """It depends on nothing of the batch, so a row always gets the same kernel."""
    packed = cache.buffer.dtype == torch.uint8 and cache.buffer.stride(0) > 0
    return gpu is not None and gpu.tuned and packed and heads in HEADS and fields.in_vectors(cache.buffer, 1)


class Variant(NamedTuple):
    """The fields are the constants of the same names in setup.cuh and batch.cuh."""

    mode: str
    page_size: int
    compression: int = 1
    integer: str = "int"
    even_rows: int = 0
    read_once: int = 0


def score_defines(tiling: Tiling, variant: Variant) -> dict[str, int | str]:
    layout = LAYOUTS[PACKED_WIDTH]
    return {
        **{name.upper(): value for name, value in variant._asdict().items()},
        "HEADS": tiling.heads,
        "ROWS": tiling.rows,
        "SHARED_TILES": int(tiling.shared_tiles),
        "STAGES": tiling.stages,
        "TRAY": tiling.tray,
        "KEY_BYTES": layout.record,
        "SCALES_AT": layout.scale_plane * variant.page_size,
        "SAMPLE_STRIDE": SAMPLE_STRIDE,
        "SCORER_BYTES": tiling.shared_bytes,
    }


@functools.cache
def score_kernel(tiling: Tiling, variant: Variant) -> launcher.Kernel:
    launch = {"BLOCKS_PER_SM": 2 if tiling.rows * tiling.heads <= 64 else 1, "PARAM_BYTES": 8 * FIELDS}
    program = Program(_SOURCE, "keysieve_score", prefixed(score_defines(tiling, variant) | launch))
    return launcher.Kernel(program, FIELDS, THREADS, tiling.claimed_bytes(variant.mode), dependent=True)


class Rows(NamedTuple):
    """The rows from `offset` of a batch of `total`: e4m3 `q` and fp32 `weights`, both `fields.in_vectors`."""

    q: Tensor
    weights: Tensor
    cache: IndexCache
    batch: Batch
    offset: int
    total: int

    def variant(self, mode: str, one_group: bool = False) -> Variant:
        batch = self.batch
        even = one_group and batch.query_starts is None and batch.visible is None
        integer = fields.integer_type(*batch_tensors(batch).values())
        return Variant(mode, self.cache.page_size, batch.compression, integer, int(even), int(one_group))


class Gates(NamedTuple):
    """Each row's best samples and their strata, and its line: scores if they fit, or else `room` candidates."""

    samples: Tensor
    strata: Tensor
    lines: Tensor
    room: int

    @property
    def fields(self) -> tuple[int, ...]:
        matrices = (self.samples, self.strata, self.lines.view(torch.int64))
        sizes = (self.samples.shape[1], self.room, self.lines.shape[1])
        return *(field for matrix in matrices for field in fields.matrix(matrix)), *sizes


def _tensor_map(buffer: Tensor) -> tuple[int, ...]:
    pages, page_size = buffer.shape[:2]
    if page_size % KEYS:
        return (0,) * 16
    stride = buffer.stride(0) if pages > 1 else page_size * PACKED_WIDTH
    return launcher.tensor_map(buffer.device, buffer.data_ptr(), pages, stride, page_size, KEYS)


def score_fields(
    rows: Rows,
    out: Tensor | None,
    *,
    fill: bool = False,
    skip_up_to: int = 0,
    found: Tensor | None = None,
    gates: Gates | None = None,
    release_early: bool = False,
) -> tuple[int, ...]:
    """The `Params` of setup.cuh. The tensors are dense along their last axes, and `found` is requests and lengths."""
    q, weights, cache, batch, offset, total = rows
    count, each = q.shape[0], rows_per_request(batch, total)
    owners = (offset // each, (offset + count - 1) // each) if batch.query_starts is None else (0, batch.requests - 1)
    parameters = (
        *_tensor_map(cache.buffer),
        *fields.strided(q), *fields.strided(weights), *fields.strided(out), *fields.matrix(cache.buffer),
        *batch_fields(batch, total, cache.page_size),
        *((0, 0) if found is None else (found.data_ptr(), found.data_ptr() + 4 * found.stride(0))),
        *(gates.fields if gates else (0,) * 9),
        len(cache.buffer), offset, count, *owners, skip_up_to, fill, release_early,
    )  # fmt: skip
    return parameters + (0,) * (FIELDS - len(parameters))


def launch_hopper(gpu: Gpu, rows: Rows, mode: str, out: Tensor | None, **options: Any) -> None:
    """`options` are those of `score_fields`."""
    (count, heads, _), each = rows.q.shape, rows_per_request(rows.batch, rows.total)
    keys = rows.batch.capacity(rows.cache.page_size) // (SAMPLE_STRIDE if mode == "sample" else 1)
    plan = plan_hopper(gpu, count, min(each, count), keys, heads)
    kernel = score_kernel(plan.tiling, rows.variant(mode, each <= plan.tiling.group))
    release_early = count == 1 or mode == "sample"  # otherwise the selection's blocks crowd onto a few SMs
    parameters = score_fields(rows, out, release_early=release_early, **options)
    launcher.launch(kernel, rows.q.device, plan.blocks, kernel.max_shared_bytes, parameters)
