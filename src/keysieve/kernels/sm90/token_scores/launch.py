"""kernel.cu's parameters, and binding it to one signature's operands."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from keysieve.batch import parameter as batches
from keysieve.formats.fp8_index import FP8_INDEX
from keysieve.formats.mxfp4_index import MXFP4_INDEX, magnitude_tables
from keysieve.kernels.common.token_scoring import Inputs, Scorer
from keysieve.kernels.sm90.token_scores.plan import (
    KEY_BYTES,
    KEYS,
    MOST_HEADS,
    SAMPLE_STRIDE,
    Keys,
    Tiling,
    plan_hopper,
    tiling_for,
)
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call, Prepared
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.gpu import HOPPER_SHARED_BYTES, Needs
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.params import STRIDED, WORD
from keysieve.runtime.symbols import COUNT, OFFSET, Address, Operand, Sizes, given

# Only fused selection has clusters. But a score has the same bits in every operation, so all take one scorer or none.
NEEDS = Needs(("WGMMA", "TMA", "clusters", "PDL", "FP8"), HOPPER_SHARED_BYTES)
_STAGE_NAMES = {"all": "score", "filtered": "score", "unlisted": "score", "sample": "sample"}
_INPUTS = {FP8_INDEX.name: "e4m3", MXFP4_INDEX.name: "e4m3", "e4m3": "e4m3", "bf16": "bf16", "fp16": "fp16"}
_STORED = {FP8_INDEX.name: "scaled", MXFP4_INDEX.name: "mxfp4"}

# A launch takes rows [offset, offset + count) of the batch. All tensors but the batch's hold only those.
PARAMS = params.Struct(
    "SCORE",
    map=params.TENSOR_MAP,  # of the cache's keys
    q=STRIDED,
    weights=STRIDED,
    out=STRIDED,
    cache=params.matrix("const char"),  # a row for each page
    batch=batches.STRUCT.as_field("Batch"),
    row_requests=params.pointer("int"),  # written if given
    row_lengths=params.pointer("int"),
    best_samples=params.matrix("float"),  # a row's threshold is the worst of these `threshold_rank`
    best_strata=params.matrix("const int"),  # where they lie, ascending
    candidates=params.matrix("Candidate"),  # a row has `room`. The first counts the others, even any that did not fit
    threshold_rank=WORD,
    room=WORD,
    longest_whole=WORD,  # a row of no more keys than this has its scores in place of candidates
    pages=WORD,
    offset=WORD,
    count=WORD,
    first_request=WORD,  # the requests that may own those rows
    last_request=WORD,
    skip_up_to=WORD,  # rows that see no more keys than this are not scored
    fill=WORD,
    release_early=WORD,  # whether the next kernel's CTAs may start with this one's
    span_starts=params.integers(1),
    span_scales=params.pointer("const float"),
    from_start=WORD,  # whether a span's scores start at column 0
    width=WORD,  # of `out`, for spans
    scale=params.DOUBLE,  # of plain e4m3 keys
    bounds=params.pointer("RowBound"),
    list_room=WORD,
    tight_rank=WORD,  # in place of `threshold_rank`, for a promising row
    any_promising=params.pointer("u32"),  # of the rows; cleared if given
)


PER_STEP = ("first_request", "last_request", "release_early")


def keys_of(call: Call) -> Keys:
    return Keys(_STORED.get(call.cache.format, "plain"), call.q.shape[2] * call.cache.buffer.dtype.itemsize)


def declines(call: Call) -> str | None:
    """It depends on nothing of the batch, so a row always gets the same kernel."""
    format, keys, heads = call.cache.format, keys_of(call), call.q.shape[1]
    if format not in _INPUTS:
        return f"it reads the formats {', '.join(_INPUTS)}, and the cache has {format}"
    if heads > MOST_HEADS:
        return f"it takes at most {MOST_HEADS} heads, and q has {heads}"
    if keys.size not in KEY_BYTES:
        return f"it takes keys of {' or '.join(map(str, KEY_BYTES))} bytes, and the cache's have {keys.size}"
    return declines_pages(call)


def declines_pages(call: Call) -> str | None:
    buffer, dim = call.cache.buffer, call.q.shape[2]
    if keys_of(call).stored == "plain" and not (buffer.dense and (buffer.shape[1] == 1 or buffer.strides[1] == dim)):
        return "it takes pages whose keys lie end to end"
    if not buffer.strides[0] or not buffer.in_vectors(1):
        return "it takes distinct pages that each start on a multiple of 16 bytes"
    return None


class Variant(NamedTuple):
    """The fields are the constants of the same names in storage.cuh and batch.cuh."""

    mode: str
    page_size: int
    compression: int = 1
    integer: str = "int"
    even_rows: bool = False
    input: str = "e4m3"
    given_heads: int = 0  # if fewer than the tiling's
    entry_keys: int = 0  # if less than a page

    @classmethod
    def of(cls, mode: str, inputs: Inputs, even_rows: bool = False) -> "Variant":
        batch, integer = inputs.batch, params.integer_type(*inputs.batch.operands)
        heads = inputs.heads if inputs.heads < tiling_for(1, inputs.heads).heads else 0
        entry_keys, kind = batch.entry_keys % batch.page_size, _INPUTS[inputs.cache.format]
        return cls(mode, batch.page_size, batch.compression, integer, even_rows, kind, heads, entry_keys)


def shared_defines(variant: Variant, tiling: Any, key_bytes: int, tile_keys: int) -> dict[str, int | str]:
    """For params.cuh, from this scorer's `Tiling` or the block scorer's."""
    return {
        **batches.STRUCT.defines,
        **PARAMS.defines,
        **{name.upper(): value for name, value in variant._asdict().items()},
        "READ_ONCE": variant.even_rows or not (tiling.shared_tiles or variant.mode == "fallback"),
        "HEADS": tiling.heads,
        "GROUP": tiling.group,
        "SHARED_TILES": tiling.shared_tiles,
        "STAGES": tiling.stages,
        "KEY_BYTES": key_bytes,
        "TILE_KEYS": tile_keys,
        "SAMPLE_STRIDE": SAMPLE_STRIDE,
        "SCORER_THREADS": tiling.threads,
        "SCORER_BYTES": tiling.shared_bytes,
    }


def score_defines(tiling: Tiling, variant: Variant) -> dict[str, int | str]:
    return {
        **shared_defines(variant, tiling, tiling.keys.size, KEYS),
        "ROWS": tiling.rows,
        "STAGED": tiling.staged,
        "STORED": tiling.keys.stored,
        "MAGNITUDES": magnitude_tables(),
    }


@functools.cache
def score_kernel(tiling: Tiling, variant: Variant) -> CudaKernel:
    tiling = tiling._replace(filters=variant.mode in ("filtered", "unlisted"))
    defines = score_defines(tiling, variant) | {
        "CTAS_PER_SM": 2 if tiling.few_registers and tiling.threads == 384 else 1
    }
    program = Program.of("kernels/sm90/token_scores/kernel.cu", "keysieve_token_score", defines)
    return CudaKernel(program, tiling.threads, tiling.claimed_bytes, pdl=True)


def map_of(call: Call, key_bytes: int, box_keys: int) -> Address:
    buffer = call.cache.buffer
    (pages, page_size), page_bytes = buffer.shape[:2], buffer.byte_strides[0]
    return params.tensor_map(call.device, buffer.address, pages, page_bytes, page_size, key_bytes, box_keys)


def requests_of(batch: batches.PagedBatch, sizes: Sizes, offset: int, count: int) -> dict[str, int]:
    """Those that may own a pass's rows."""
    if batch.ragged:
        return {"first_request": 0, "last_request": sizes.requests - 1}
    each = batch.rows_per_request(sizes)
    return {"first_request": offset // each, "last_request": (offset + count - 1) // each}


def score_fields(inputs: Inputs, out: Operand | None) -> dict[str, Any]:
    """What every launch has of `PARAMS`. The tensors are dense along their last axes."""
    buffer = inputs.cache.buffer
    (pages, page_size), page_bytes = buffer.shape[:2], buffer.byte_strides[0]
    fields = {
        "q": inputs.q,
        "weights": inputs.weights,
        "out": out,
        "cache": Operand(torch.uint8, buffer.address, (pages, page_bytes), (page_bytes, 1)),
        "batch": inputs.batch.cuda_fields(),
        "pages": pages,
        "offset": OFFSET,
        "count": COUNT,
        "scale": inputs.cache.scale,
    }
    stored, key_bytes = keys_of(inputs.call)
    if page_size % KEYS == 0 and stored != "mxfp4":
        fields["map"] = map_of(inputs.call, key_bytes, KEYS)
    return fields


class HopperScorer(Scorer):
    """For fp32 weights. The modes with thresholds take `more` fields of `PARAMS`."""

    in_vectors = True

    def __init__(self, *arguments: Any, mode: str = "all", more: dict[str, Any] | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._mode, self._sampling = mode, mode == "sample"
        fields = score_fields(self._inputs, self._out) | {"fill": self._fill, "skip_up_to": self._skip_up_to}
        fields |= {name: given(name) for name in PER_STEP} | (more or {})
        fields["row_requests"], fields["row_lengths"] = self._found
        self._slots = PARAMS.slots(fields)
        self._launch = functools.cache(self._bind)

    def _bind(self, tiling: Tiling, even_rows: bool) -> Launch:
        kernel = score_kernel(tiling, Variant.of(self._mode, self._inputs, even_rows))
        return Launch(self._inputs.call, _STAGE_NAMES[self._mode], kernel, self._slots, [given("ctas")])

    def step(self, sizes: Sizes, offset: int, count: int, **values: int) -> Step:
        inputs, batch = self._inputs, self._inputs.batch
        each, keys = min(batch.rows_per_request(sizes), sizes.rows), batch.capacity(sizes)
        plan = plan_hopper(inputs.call.gpu, count, each, keys, inputs.heads, self._sampling, keys_of(inputs.call))
        launch = self._launch(plan.tiling, batch.even and each <= plan.tiling.group)
        run = launch.bind(
            ctas=plan.ctas,
            offset=offset,
            count=count,
            release_early=count == 1 or self._sampling,  # otherwise the selection's CTAs crowd onto a few SMs
            **requests_of(batch, sizes, offset, count),
            **values,
        )
        return run, launch, plan

    def variants(self, least_rows: int = 1) -> Iterable[Launch]:
        """For requests of `least_rows` or more. From KEYS on, all are alike."""
        inputs, even = self._inputs, self._inputs.batch.even
        counts = range(least_rows, min(KEYS, inputs.batch.most_rows_per_request) + 1)
        tilings = {each: tiling_for(each, inputs.heads, self._sampling, keys_of(inputs.call)) for each in counts}
        return {self._launch(tiling, even and each <= tiling.group) for each, tiling in tilings.items()}


def backend(prepare: Callable[[type[Scorer], Call], Prepared]) -> Backend:
    return Backend("sm90", functools.partial(prepare, HopperScorer), declines, NEEDS)
