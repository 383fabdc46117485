"""The parameters of attention's CUDA kernels, and what a signature fixes of them."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from keysieve.batch import parameter as batches
from keysieve.kernels.common.sources import Reach, Source, is_flash_mla, max_logits_of, rope_of, sources_of
from keysieve.kernels.common.splits import Reduction
from keysieve.runtime import params
from keysieve.runtime.backends import Call, Prepared
from keysieve.runtime.params import STRIDED, WORD
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import COUNT, OFFSET, Address, Operand, Sizes, given

SOURCE = params.Struct(
    "SOURCE",
    keys=STRIDED,  # [pages, page_size, kv_heads]
    second=STRIDED,  # the same, of a KV cache's values or a packed one's scales; or the bits of the one scale
    list=params.integers("REACH == Reach::blocks ? 3 : 2"),  # slots [rows, k], or blocks [rows, kv_heads, k]
    lengths=params.integers(1),
    k=WORD,
    pages=WORD,
)
PARAMS = params.Struct(
    "ATTENTION",
    q=STRIDED,
    rope=STRIDED,  # the last atom of a latent's queries
    sinks=STRIDED,
    out=STRIDED,  # [rows, heads, clusters], and then a dense axis of dims
    lse=STRIDED,
    max_logits=STRIDED,
    masks=params.matrix("const u32"),  # of query groups, as index_union.cu leaves them
    statuses=params.pointer("GroupStatus"),
    dequantized=params.pointer("u32"),  # whether the keys fitted in their bf16 copy
    sources=SOURCE.as_field("Source", 2),
    batch=batches.STRUCT.as_field("Batch"),
    offset=WORD,  # the row of `q`, of the lists and of the batch that is the outputs' first
    kv_heads=WORD,  # where CTA_KV_HEADS KV heads count as one
    group=WORD,
    head_blocks=WORD,
    splits=WORD,
    window=WORD,
    rows=WORD,
    row_step=WORD,  # of a persistent CTA
    scale=params.DOUBLE,  # makes the logits base 2
)


class Lookup(NamedTuple):
    """How a variant finds its keys. The fields are the constants of the same names in the headers."""

    reach: str
    page_size: int
    extra_page_size: int = 0
    block_size: int = 1
    compression: int = 1
    integer: str = "int"
    even_rows: bool = True
    flash_mla: bool = False
    q_group: int = 1
    tail_back: int = -1
    remainder: bool = False

    @classmethod
    def of_slots(cls, sources: Sequence[Source], flash_mla: bool) -> "Lookup":
        first, *extra = (source.page_size for source in sources)
        integer = params.integer_type(*(operand for source in sources for operand in (source.listed, source.lengths)))
        return cls("slots", first, sum(extra), integer=integer, flash_mla=flash_mla)

    def defines(self, dtype: torch.dtype) -> dict[str, int | str]:
        """For attention.cuh, with queries of that dtype."""
        own = {name.upper(): value for name, value in self._asdict().items()}
        own["INPUT"] = "bf16" if dtype == torch.bfloat16 else "fp16"
        return batches.STRUCT.defines | SOURCE.defines | PARAMS.defines | own


def source_fields(source: Source) -> dict[str, Any]:
    keys, second, layout = source.keys, source.values or source.keys, source.format.layout
    if layout is not None:
        scales = keys.address + layout.scales_at(source.page_size)
        second = Operand(keys.dtype, scales, keys.shape[:2], (keys.strides[0], layout.scale_stride))
        keys = Operand(keys.dtype, keys.address, keys.shape[:2], (keys.strides[0], layout.record))
    elif source.is_plain_fp8_latent:
        (bits,) = struct.unpack("I", struct.pack("f", source.key_scale))
        second = Operand(keys.dtype, Address(str(bits)), keys.shape[:2], (0, 0))
    listed = {"list": source.listed, "lengths": source.lengths, "k": source.k}
    return {"keys": keys, "second": second, "pages": keys.shape[0], **listed}


class CudaAttention(Prepared):
    """A prepared sparse, block or paged attention, with the `_fields` of `PARAMS` that every launch has."""

    def __init__(self, call: Call) -> None:
        sources = sorted(sources_of(call), key=lambda source: source.k)  # only the last list's padding is skipped
        self._call, self._sources = call, sources
        self._heads, self._kv_heads = call.q.shape[1], sources[0].kv_heads
        self._reduction = Reduction(call, call.copies.in_vectors(call.out.out))
        q, rope = call.copies.in_vectors(call.q), getattr(call, "q_rope", None)
        self._fields: dict[str, Any] = {
            "q": q,
            "rope": rope_of(q, rope and call.copies.in_vectors(rope)) if sources[0].values is None else None,
            "max_logits": max_logits_of(call),
            "sources": [source_fields(source) for source in sources],
            "offset": OFFSET,
            "splits": given("splits"),
            "rows": COUNT,
            "scale": call.scale / math.log(2),
        }
        self._reach: Reach | None = None
        self._lookup = Lookup.of_slots(sources, is_flash_mla(call))
        if hasattr(call, "batch"):
            self._batch, self._reach = batches.PagedBatch(call.batch, sources[0].page_size), Reach.of(call)
            self._fields |= {"batch": self._batch.cuda_fields(), "window": self._reach.window}
            self._fields["sources"][0]["k"] = self._reach.k
            self._lookup = self._lookup._replace(
                reach="window" if call.blocks is None else "blocks",
                block_size=self._reach.block_size or 1,
                tail_back=self._reach.tail_back,
                compression=self._batch.compression,
                integer=params.integer_type(call.blocks, *self._batch.operands),
                even_rows=self._batch.even,
            )

    def _most_keys(self, capacity: int, tile_keys: int) -> int:
        """Of a row. Each list starts a new tile."""
        if self._reach is None:
            return sum(ceil_div(source.k, tile_keys) * tile_keys for source in self._sources)
        return self._reach.most_keys(capacity, self._call.batch_invariant)

    def _capacity(self, sizes: Sizes) -> int:
        return 0 if self._reach is None else self._batch.capacity(sizes)
