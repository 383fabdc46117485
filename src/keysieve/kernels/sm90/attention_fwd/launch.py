"""Binding kernel.cu to one signature's operands."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from keysieve.formats.base import Layout
from keysieve.kernels.common.attention import PARAMS, CudaAttention, Lookup
from keysieve.kernels.common.sources import Source, max_logits_of, sources_of
from keysieve.kernels.sm90.attention_fwd import plan as plans
from keysieve.kernels.sm90.attention_fwd.plan import ATOM_DIMS, KEYS, Entries, HopperPlan, Tiling
from keysieve.runtime.backends import Backend, Call
from keysieve.runtime.checks import MAX_KEYS
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.gpu import HOPPER_SHARED_BYTES, Needs
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import Sizes, given

NEEDS = Needs(("WGMMA", "TMA", "clusters", "PDL", "FP8"), HOPPER_SHARED_BYTES)
FORMATS = ("fp8_v32", "fp8_v4", "fp8_nope", "bf16", "fp16")  # and e4m3, for latents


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


def attention_defines(tiling: Tiling, lookup: Lookup, dtype: torch.dtype, cluster: int) -> dict[str, int | str]:
    key_atoms, value_atoms, latent, layout, _ = tiling.entries
    return {
        **lookup.defines(dtype),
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


class HopperAttention(CudaAttention):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._entries, self._launch = entries_of(self._sources[0]), functools.cache(self._bind)
        self._fields["row_step"], self._listed_keys = given("at_once"), self._most_keys(0, KEYS)
        # A latent's heads fill a tile, so its rows have nothing to gain from sharing one.
        if self._reach and not self._entries.latent:
            self.takes_every_size = not self._reach.shares_keys(2, call.batch_invariant)

    def _plan(self, rows: int, capacity: int, entries: Entries | None = None) -> HopperPlan:
        call, reach, keys = self._call, self._reach, self._most_keys(capacity, KEYS)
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
        plan = self._plan(rows, self._capacity(sizes))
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
