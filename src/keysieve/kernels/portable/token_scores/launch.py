"""kernel.cu's parameters, and binding it to one signature's operands."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from keysieve import formats
from keysieve.batch import parameter as batches
from keysieve.formats import index_tiles
from keysieve.formats.mxfp4_index import MXFP4_INDEX, magnitude_tables
from keysieve.kernels.common.access import access_of
from keysieve.kernels.common.token_scoring import Scorer
from keysieve.kernels.portable.token_scores.plan import MOST_GROUP_ROWS, ScorePlan, Shape, Tiling, plan_scores
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call, Prepared
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.params import STRIDED, WORD
from keysieve.runtime.symbols import COUNT, OFFSET, Operand, Sizes, given

_INPUTS = {torch.float8_e4m3fn: "e4m3", torch.bfloat16: "bf16", torch.float16: "fp16"}
_WEIGHTS = {torch.float32: "FP32", torch.bfloat16: "BF16", torch.float16: "FP16"}
_PLANNED = ScorePlan._fields[2:]

PARAMS = params.Struct(
    "SCORE",
    q=STRIDED,
    weights=STRIDED,
    out=STRIDED,
    keys=STRIDED,  # [pages, page_size, dim]
    batch=batches.STRUCT.as_field("Batch"),
    row_requests=params.pointer("int"),  # written if given
    row_lengths=params.pointer("int"),
    span_starts=params.integers(1),
    span_scales=STRIDED,
    from_start=WORD,  # whether a span's scores start at column 0
    width=WORD,  # of `out`
    pages=WORD,
    offset=WORD,
    count=WORD,
    skip_up_to=WORD,  # rows that see no more keys than this are not scored
    fill=WORD,
    scale=params.DOUBLE,  # of plain keys
    **dict.fromkeys(_PLANNED, WORD),
)


class Variant(NamedTuple):
    """The fields are the constants of the same names in config.cuh and batch.cuh."""

    stored: str
    integer: str
    page_size: int = 1
    entry_keys: int = 1
    compression: int = 1
    even_rows: bool = False
    spans: bool = False
    scales_at: int = 0  # in bytes, within a page
    scale_stride: int = 0


class Kernel:
    """The kernel for some `fields` of `PARAMS`, in any of its tilings."""

    def __init__(self, call: Call, variant: Variant, fields: dict[str, Any]) -> None:
        q, keys = fields["q"], fields["keys"]
        (_, heads, dim), fp8 = q.shape, q.dtype.itemsize == 1
        self._call, self._spans, fp8_mma = call, variant.spans, fp8 and call.gpu.uses("FP8")
        self._shape = Shape(heads, dim * q.dtype.itemsize, keys.shape[2] * keys.dtype.itemsize, fp8 and not fp8_mma)
        self._slots = PARAMS.slots(fields | {name: given(name) for name in _PLANNED} | {"count": COUNT})
        self._defines = {
            **batches.STRUCT.defines,
            **PARAMS.defines,
            **{name.upper(): value for name, value in variant._asdict().items()},
            "INPUT": _INPUTS[q.dtype],
            "FP8_MMA": fp8_mma,
            "DIM": dim,
            "HEADS": heads,
            "HEAD_BLOCK": self._shape.head_block,
            "Q_ACCESS": access_of(q),
            "KEY_ACCESS": access_of(keys),
            "WEIGHTS": _WEIGHTS[fields["weights"].dtype],
            "KEY_STRIDE": "p.keys.strides[1]" if variant.spans else keys.byte_strides[1],
            "OUT_STRIDE": "i64(4)" if fields["out"].dense else "p.out.strides[1]",
            "MAGNITUDES": magnitude_tables(),
        }
        self._launch = functools.cache(self._bind)

    def _bind(self, tiling: Tiling) -> Launch:
        shared_bytes = tiling.shared_bytes(self._shape)
        defines = {name.upper(): value for name, value in tiling._asdict().items()} | {"SHARED_BYTES": shared_bytes}
        program = Program.of("kernels/portable/token_scores/kernel.cu", "keysieve_token_score", self._defines | defines)
        kernel = CudaKernel(program, 32 * tiling.warps, shared_bytes)
        return Launch(self._call, "score", kernel, self._slots, [given("ctas")])

    def _plan(self, rows: int, rows_per_request: int, capacity: int) -> ScorePlan:
        return plan_scores(self._call.gpu, rows, rows_per_request, capacity, self._shape, self._spans)

    def step(self, count: int, rows_per_request: int, capacity: int, /, **values: int) -> Step:
        plan = self._plan(count, max(1, min(rows_per_request, count)), capacity)
        launch = self._launch(plan.tiling)
        return launch.bind(count=count, **plan._asdict(), **values), launch, plan

    def variants(self, most_rows_per_request: int) -> set[Launch]:
        counts = range(1, min(MOST_GROUP_ROWS + 1, most_rows_per_request) + 1)
        return {self._launch(self._plan(rows, rows, 0).tiling) for rows in counts}


def _keys_of(cache: Any, variant: Variant) -> tuple[Operand, Variant]:
    """Their values, and the variant with how they are stored."""
    buffer, format = cache.buffer, formats.named(cache.format)
    if (layout := format.layout) is None:
        return buffer, variant
    shape = (*buffer.shape[:2], layout.quantized * layout.bits // 8)
    return Operand(torch.uint8, buffer.address, shape, (buffer.strides[0], layout.record, 1)), variant._replace(
        stored="mxfp4" if format is MXFP4_INDEX else "scaled",
        scales_at=layout.scales_at(variant.page_size),
        scale_stride=layout.scale_stride,
    )


class PortableScorer(Scorer):
    """For any head count and dim."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        inputs, batch = self._inputs, self._inputs.batch
        paging = batch.page_size, batch.entry_keys, batch.compression, batch.even
        keys, variant = _keys_of(inputs.cache, Variant("plain", params.integer_type(*batch.operands), *paging))
        batch_fields = batch.cuda_fields()
        fields = {
            "q": inputs.q,
            "weights": inputs.weights,
            "out": self._out,
            "keys": keys,
            "batch": batch_fields,
            "row_requests": self._found[0],
            "row_lengths": self._found[1],
            "width": batch_fields["capacity"],
            "pages": keys.shape[0],
            "offset": OFFSET,
            "skip_up_to": self._skip_up_to,
            "fill": self._fill,
            "scale": inputs.cache.scale,
        }
        self._kernel = Kernel(inputs.call, variant, fields)

    def step(self, sizes: Sizes, offset: int, count: int, **values: int) -> Step:
        batch = self._inputs.batch
        return self._kernel.step(count, batch.rows_per_request(sizes), batch.capacity(sizes), offset=offset, **values)

    def variants(self) -> Iterable[Launch]:
        return self._kernel.variants(self._inputs.batch.most_rows_per_request)


def backend(prepare: Callable[[type[Scorer], Call], Prepared]) -> Backend:
    return Backend("portable", functools.partial(prepare, PortableScorer), index_tiles.declines)
