"""kernel.cu's parameters, and binding it to one signature's operands."""

import functools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from keysieve.batch import parameter as batches
from keysieve.formats.base import Layout
from keysieve.kernels.common.sources import Reach, Source, is_flash_mla, max_logits_of, rope_of, sources_of
from keysieve.kernels.common.splits import Reduction
from keysieve.kernels.sm90.attention_fwd import plan as plans
from keysieve.kernels.sm90.attention_fwd.plan import ATOM_DIMS, KEYS, Entries, HopperPlan, Tiling
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call, Prepared
from keysieve.runtime.checks import MAX_KEYS
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.gpu import HOPPER_SHARED_BYTES, Needs
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.params import STRIDED, WORD
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import COUNT, OFFSET, Address, Operand, Sizes, given

NEEDS = Needs(("WGMMA", "TMA", "clusters", "PDL", "FP8"), HOPPER_SHARED_BYTES)
FORMATS = ("fp8_v32", "fp8_v4", "fp8_nope", "bf16", "fp16")  # and e4m3, for latents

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


def entries_of(source: Source) -> Entries:
    atoms = (source.dim // ATOM_DIMS, source.value_dim // ATOM_DIMS)
    if source.is_plain_fp8_latent:
        dim = source.dim
        return Entries(*atoms, latent=True, layout=Layout(dim, dim, 0, dim, dim, 0, 0, 0))
    if source.values is None:
        return Entries(*atoms, latent=True, layout=source.format.layout)
    return Entries(
        *atoms, dense_heads=(source.keys.strides[2], source.values.strides[2]) == (source.dim, source.value_dim)
    )


def declines(call: Call, formats: Sequence[str] = FORMATS) -> str | None:
    """It depends on nothing of the batch, so a row always gets the same kernel."""
    sources = sources_of(call)
    for source in sources:
        buffers = [source.keys] if source.values is None else [source.keys, source.values]
        if source.format.name not in formats and not source.is_plain_fp8_latent:
            return f"it reads the formats {', '.join(formats)}, and the cache has {source.format.name}"
        if source.dim % ATOM_DIMS or source.value_dim % ATOM_DIMS:
            return f"it takes dims in multiples of {ATOM_DIMS}, and the cache has {source.dim, source.value_dim}"
        if not all(buffer.in_vectors(-1 if source.format.width is None else 1) for buffer in buffers):
            return "it takes dense keys and values that each start on a multiple of 16 bytes"
    if len(set(map(entries_of, sources))) > 1:
        return "it takes two caches only if their formats and layouts agree"
    return None


def declines_sharing(call: Call, formats: Sequence[str] = FORMATS) -> str | None:
    """For the back ends that share work among a prompt's rows."""
    if call.batch_invariant:
        return "the other rows would change a row's bits, under batch_invariant"
    return declines(call, formats)


class Lookup(NamedTuple):
    """How a variant finds its keys. The fields are the constants of the same names in config.cuh and batch.cuh."""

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


def attention_defines(tiling: Tiling, lookup: Lookup, dtype: torch.dtype, cluster: int) -> dict[str, int | str]:
    key_atoms, value_atoms, latent, layout, _ = tiling.entries
    return {
        **batches.STRUCT.defines,
        **SOURCE.defines,
        **PARAMS.defines,
        **{name.upper(): value for name, value in lookup._asdict().items()},
        "INPUT": "bf16" if dtype == torch.bfloat16 else "fp16",
        "TILE_M": tiling.tile_m,
        "STAGES": tiling.stages,
        "CTAS_PER_SM": tiling.ctas_per_sm,
        "CLUSTER": cluster,
        "READ_ONCE": tiling.read_once,
        "CTA_KV_HEADS": tiling.cta_kv_heads,
        "CONSUMER_REGISTERS": tiling.registers[0],
        "PRODUCER_REGISTERS": tiling.registers[1],
        "KEY_ATOMS": key_atoms,
        "VALUE_ATOMS": value_atoms,
        "LATENT": latent,
        "QUANTIZED": layout.quantized if layout else 0,
        "SCALE_GROUPS": layout.quantized // layout.group if layout else 0,
        "TAIL_AT": layout.tail_at if layout else 0,
        "TAIL_BYTES": 2 * layout.tail if layout else 0,
        "ONE_SCALE": bool(layout and not layout.scale_stride),
        "EXPONENT_SCALES": bool(layout and layout.exponent_scales),
        "ROWS_PER_CTA": plans.GROUPS_PER_CTA if tiling.persistent and lookup.q_group > 1 else plans.ROWS_PER_CTA,
        "SHARED_BYTES": tiling.shared_bytes,
    }


@functools.cache
def attention_kernel(tiling: Tiling, lookup: Lookup, dtype: torch.dtype, cluster: int) -> CudaKernel:
    folder = "kernels/sm90/attention_fwd" + "/persistent" * tiling.persistent
    program = Program.of(
        f"{folder}/kernel.cu",
        "keysieve_attention" + "_persistent" * tiling.persistent,
        attention_defines(tiling, lookup, dtype, cluster),
    )
    return CudaKernel(program, tiling.threads, tiling.shared_bytes, cluster, pdl=True)


def source_fields(source: Source) -> dict[str, Any]:
    keys, second, layout = source.keys, source.values or source.keys, source.format.layout
    if layout is not None:
        scales = keys.address + layout.scale_plane * source.page_size + layout.scale_at
        second = Operand(keys.dtype, scales, keys.shape[:2], (keys.strides[0], layout.scale_stride))
        keys = Operand(keys.dtype, keys.address, keys.shape[:2], (keys.strides[0], layout.record))
    elif source.is_plain_fp8_latent:
        (bits,) = struct.unpack("I", struct.pack("f", source.key_scale))
        second = Operand(keys.dtype, Address(str(bits)), keys.shape[:2], (0, 0))
    listed = {"list": source.listed, "lengths": source.lengths, "k": source.k}
    return {"keys": keys, "second": second, "pages": keys.shape[0], **listed}


class HopperAttention(Prepared):
    """A prepared sparse, block or paged attention."""

    def __init__(self, call: Call) -> None:
        sources = sorted(sources_of(call), key=lambda source: source.k)  # only the last list's padding is skipped
        self._call, self._sources, self._entries = call, sources, entries_of(sources[0])
        self._heads, self._kv_heads = call.q.shape[1], sources[0].kv_heads
        self._reduction = Reduction(call, call.copies.in_vectors(call.out.out))
        q, rope = call.copies.in_vectors(call.q), getattr(call, "q_rope", None)
        self._fields: dict[str, Any] = {
            "q": q,
            "rope": rope_of(q, rope and call.copies.in_vectors(rope)) if self._entries.latent else None,
            "max_logits": max_logits_of(call),
            "sources": [source_fields(source) for source in sources],
            "offset": OFFSET,
            "splits": given("splits"),
            "rows": COUNT,
            "row_step": given("at_once"),
            "scale": call.scale / math.log(2),
        }
        self._reach: Reach | None = None
        self._listed_keys = sum(ceil_div(source.k, KEYS) * KEYS for source in sources)
        self._lookup = Lookup.of_slots(sources, is_flash_mla(call))
        if hasattr(call, "batch"):
            batch, self._reach = batches.PagedBatch(call.batch, sources[0].page_size), Reach.of(call)
            # A latent's heads fill a tile, so its rows have nothing to gain from sharing one.
            self._batch, self.takes_every_size = (
                batch,
                self._entries.latent or not self._reach.shares_keys(2, call.batch_invariant),
            )
            self._fields |= {"batch": batch.cuda_fields(), "window": self._reach.window}
            self._fields["sources"][0]["k"] = self._reach.k
            self._lookup = self._lookup._replace(
                reach="window" if call.blocks is None else "blocks",
                block_size=self._reach.block_size or 1,
                tail_back=self._reach.tail_back,
                compression=batch.compression,
                integer=params.integer_type(call.blocks, *batch.operands),
                even_rows=batch.even,
            )
        self._launch = functools.cache(self._bind)

    def _plan(self, rows: int, capacity: int, entries: Entries | None = None) -> HopperPlan:
        call, reach = self._call, self._reach
        keys = self._listed_keys if reach is None else reach.most_keys(capacity, call.batch_invariant)
        options = (
            call.num_splits,
            call.batch_invariant,
            self._lookup.reach != "blocks",
            max_logits_of(call) is not None,
            reach is None,
        )
        return plans.plan_hopper(call.gpu, entries or self._entries, rows, self._heads, self._kv_heads, keys, *options)

    def _heads_in(self, tiling: Tiling) -> tuple[int, int, int]:
        """The KV heads as its CTAs count them, and the heads and the CTAs of each."""
        kv_heads = self._kv_heads // tiling.cta_kv_heads
        return kv_heads, self._heads // kv_heads, ceil_div(self._heads // kv_heads, tiling.tile_m)

    def _bind(
        self,
        tiling: Tiling,
        cluster: int,
        in_parts: bool,
        lookup: Lookup | None = None,
        stage: str = "attend",
        more: dict[str, Any] | None = None,
    ) -> Launch:
        kv_heads, group, head_blocks = self._heads_in(tiling)
        sizes = {"kv_heads": kv_heads, "group": group, "head_blocks": head_blocks}
        slots = PARAMS.slots(self._fields | sizes | self._reduction.targets(in_parts)._asdict() | (more or {}))
        kernel = attention_kernel(tiling, lookup or self._lookup, self._call.q.dtype, cluster)
        notes = {} if in_parts else {"reduce": "CUDA, within a cluster" if cluster > 1 else "none needed"}
        ctas = given("at_once") * (kv_heads * head_blocks) * given("splits")
        return Launch(
            self._call, stage, kernel, slots, [given("ctas") if lookup and lookup.remainder else ctas], notes=notes
        )

    def _remainder(self, launch: Launch, plan: HopperPlan, rows: int, **values: int) -> Step:
        """For a launch whose lookup says `remainder`."""
        kv_heads, _, head_blocks = self._heads_in(plan.tiling)
        ctas = plans.remainder_ctas(self._call.gpu, plan.tiling, rows * kv_heads * head_blocks)
        return launch.bind(offset=0, count=rows, at_once=0, splits=1, ctas=ctas, **values), launch, plan

    def plan(self, sizes: Sizes) -> list[Step] | str:
        rows = sizes.rows
        if self._reach and not self.takes_every_size and self._batch.rows_per_request(sizes) > 1:
            return "it takes a row at a time, and a request's rows can share each read of its keys"
        plan = self._plan(rows, 0 if self._reach is None else sizes.columns * self._lookup.page_size)
        parts, splits = plan.parts, plan.splits
        each_pass = [
            {"offset": at, "count": count, "at_once": count, "splits": splits}
            for at, count in self._reduction.passes(rows, parts)
        ]
        if plan.tiling.persistent:
            each_pass[0]["at_once"] = plans.rows_at_once(self._call.gpu, rows, ceil_div(self._heads, plans.WIDE))
        return self._reduction.steps(self._launch(plan.tiling, plan.cluster, parts > 1), plan, parts, each_pass)

    def variants(self) -> Iterable[Launch]:
        capacities = [KEYS * tiles for tiles in plans.TILE_EDGES] if self._lookup.reach == "window" else [MAX_KEYS]
        found = {self._plan(rows, capacity) for rows in plans.row_edges(self._call.gpu) for capacity in capacities}
        launches = {self._launch(plan.tiling, plan.cluster, plan.parts > 1) for plan in found}
        return launches | self._reduction.variants(plan.parts for plan in found)


BACKEND = Backend("sm90", HopperAttention, declines, NEEDS)
