"""Hands one run of rows to kernel.cu."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from keysieve.batch import Batch, batch_fields, batch_tensors, rows_per_request
from keysieve.caches.index import PACKED_WIDTH, IndexCache
from keysieve.caches.packed import LAYOUTS
from keysieve.indexer.tokens.hopper.plan import HEADS, KEYS, SAMPLE_STRIDE, THREADS, Tiling, plan_hopper
from keysieve.runtime import fields, launcher
from keysieve.runtime.compiler import Program
from keysieve.runtime.device import Gpu

_SOURCE = Path(__file__).with_name("kernel.cu")
_FIELDS = 80  # a multiple of 8, as the tensor map is aligned to 64 bytes


def serves(gpu: Gpu | None, cache: IndexCache, heads: int) -> bool:
    """It depends on nothing of the batch, so a row always gets the same kernel."""
    packed = cache.buffer.dtype == torch.uint8 and cache.buffer.stride(0) > 0
    return gpu is not None and gpu.tuned and packed and heads in HEADS and fields.in_vectors(cache.buffer, 1)


class Variant(NamedTuple):
    """The fields are the constants of the same names in config.cuh and batch.cuh."""

    mode: str
    page_size: int
    compression: int = 1
    integer: str = "int"
    even_rows: int = 0
    read_once: int = 0


@functools.cache
def score_kernel(tiling: Tiling, variant: Variant) -> launcher.Kernel:
    layout = LAYOUTS[PACKED_WIDTH]
    defines: dict[str, int | str] = {
        **{name.upper(): value for name, value in variant._asdict().items()},
        "HEADS": tiling.heads,
        "ROWS": tiling.rows,
        "SHARED_TILES": int(tiling.shared_tiles),
        "STAGES": tiling.stages,
        "BLOCKS_PER_SM": 2 if tiling.rows * tiling.heads <= 64 else 1,
        "KEY_BYTES": layout.record,
        "SCALES_AT": layout.scale_plane * variant.page_size,
        "SAMPLE_STRIDE": SAMPLE_STRIDE,
        "SHARED_BYTES": tiling.shared_bytes,
        "PARAM_BYTES": 8 * _FIELDS,
    }
    program = Program(_SOURCE, "keysieve_score", tuple((f"KS_{name}", value) for name, value in defines.items()))
    return launcher.Kernel(program, _FIELDS, THREADS, tiling.claimed_bytes, dependent=True)


class Rows(NamedTuple):
    """The rows from `offset` of a batch of `total`: e4m3 `q` and fp32 `weights`, both `fields.in_vectors`."""

    q: Tensor
    weights: Tensor
    cache: IndexCache
    batch: Batch
    offset: int
    total: int


def _address(values: Tensor | None) -> int:
    return 0 if values is None else values.data_ptr()


def _tensor_map(buffer: Tensor) -> tuple[int, ...]:
    pages, page_size = buffer.shape[:2]
    if page_size % KEYS:
        return (0,) * 16
    stride = buffer.stride(0) if pages > 1 else page_size * PACKED_WIDTH
    return launcher.tensor_map(buffer.device, buffer.data_ptr(), pages, stride, page_size, KEYS)


def launch_hopper(
    gpu: Gpu,
    rows: Rows,
    mode: str,
    out: Tensor | None,
    *,
    fill: bool = False,
    skip_up_to: int = 0,
    found: Tensor | None = None,
    wanted: Tensor | None = None,
    gates: Tensor | None = None,
    candidates: Tensor | None = None,
) -> None:
    """The arguments are the `Params` of config.cuh, dense along their last axes. `found` is requests and lengths."""
    q, weights, cache, batch, offset, total = rows
    (count, heads, _), keys = q.shape, batch.capacity(cache.page_size) // (SAMPLE_STRIDE if mode == "sample" else 1)
    each = rows_per_request(batch, total)
    plan = plan_hopper(gpu, count, min(each, count), keys, heads)
    owners = (offset // each, (offset + count - 1) // each) if batch.query_starts is None else (0, batch.requests - 1)
    release_early = count == 1 or wanted is not None  # otherwise the selection's blocks crowd onto a few SMs
    parameters = (
        *_tensor_map(cache.buffer),
        *fields.strided(q), *fields.strided(weights), *fields.strided(out), *fields.matrix(cache.buffer),
        *batch_fields(batch, total, cache.page_size),
        *((0, 0) if found is None else (found.data_ptr(), found.data_ptr() + 4 * found.stride(0))),
        _address(wanted), *fields.matrix(gates), *fields.matrix(candidates),
        *(0 if given is None else given.shape[1] for given in (gates, candidates)),
        len(cache.buffer), offset, count, *owners, skip_up_to, fill, release_early,
    )  # fmt: skip
    one_group = each <= plan.tiling.group and wanted is None
    even = one_group and batch.query_starts is None and batch.visible is None
    integer = fields.integer_type(*batch_tensors(batch).values())
    kernel = score_kernel(
        plan.tiling, Variant(mode, cache.page_size, batch.compression, integer, int(even), int(one_group))
    )
    padding = (0,) * (_FIELDS - len(parameters))
    launcher.launch(kernel, q.device, plan.blocks, plan.tiling.claimed_bytes, parameters + padding)
