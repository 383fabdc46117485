"""Binding kernel.cu to one signature's operands."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from keysieve.kernels.common.access import access_of
from keysieve.kernels.common.attention import PARAMS, CudaAttention, Lookup
from keysieve.kernels.common.sources import Source, max_logits_of, sources_of
from keysieve.kernels.portable.attention_fwd.latent import plan as plans
from keysieve.kernels.portable.attention_fwd.latent.plan import KEYS, Entries, LatentPlan, Tiling
from keysieve.runtime.backends import Backend, Call
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import COUNT, Operand, Sizes, given

_UNIT = 64  # the dims that a key's eight lanes dequantise at once


class Stored(NamedTuple):
    """As in storage.cuh."""

    quantized: int
    group: int
    tail_at: int
    scale_words: int
    exponent_scales: bool
    access: str

    @classmethod
    def of(cls, source: Source) -> "Stored":
        keys, layout = source.keys, source.format.layout
        if layout is None:
            return cls(source.dim * source.is_plain_fp8_latent, source.dim, 0, 0, False, access_of(keys))
        codes = Operand(keys.dtype, keys.address, (*keys.shape[:2], _UNIT), (keys.strides[0], layout.record, 1))
        words = ceil_div(layout.quantized // layout.group, 4 if layout.exponent_scales else 1)
        # A packed cache starts on a word, as do its pages.
        access = "vectors" if access_of(codes, layout.tail_at) == "vectors" else "words"
        return cls(layout.quantized, layout.group, layout.tail_at, words, layout.exponent_scales, access)

    def raw_bytes(self, dim: int) -> int:
        """An odd multiple of 64."""
        return ceil_div(2 * dim - self.quantized + 4 * max(self.scale_words, bool(self.quantized)), 64) * 64 | 64

    def define(self) -> str:
        return ", ".join([*(str(int(field)) for field in self[:-1]), f"Access::{self.access}"])


def declines(call: Call) -> str | None:
    """It reads plain tensors; and grouped e4m3 with any bf16 tail, whose parts each start on a word."""
    for source in sources_of(call):
        layout = source.format.layout
        if source.format.width is not None and (
            layout is None
            or layout.bits != 8
            or any(part % _UNIT for part in (layout.quantized, layout.tail))
            or (layout.group % _UNIT and layout.group not in (8, 16, 32))
            or any(part % 4 for part in (layout.record, layout.tail_at, layout.scale_at, layout.scale_stride))
        ):
            return f"it does not read the format {source.format.name}"
    return None


@functools.cache
def latent_kernel(tiling: Tiling, stored: tuple[Stored, ...], lookup: Lookup, dtype: torch.dtype) -> CudaKernel:
    defines: dict[str, int | str] = {
        **lookup.defines(dtype),
        "TILE_M": tiling.tile_m,
        "SLICES": tiling.slices,
        "READ_ONCE": tiling.read_once,
        "CTAS_PER_SM": tiling.most_ctas_per_sm,
        "LATENT": True,
        "CTA_KV_HEADS": 1,
        "DIM": tiling.entries.dim,
        "RAW_BYTES": tiling.entries.raw_bytes,
        "FIRST_STORED": stored[0].define(),
        "EXTRA_STORED": stored[-1].define(),
        "SHARED_BYTES": tiling.shared_bytes,
    }
    program = Program.of("kernels/portable/attention_fwd/latent/kernel.cu", "keysieve_attention", defines)
    return CudaKernel(program, tiling.threads, tiling.shared_bytes)


class PortableLatent(CudaAttention):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._stored, dim = tuple(map(Stored.of, self._sources)), self._sources[0].dim
        dequantizes = any(one.quantized for one in self._stored)
        self._entries = Entries(dim, max(one.raw_bytes(dim) for one in self._stored) * dequantizes)
        self._launch = functools.cache(self._bind)

    def _plan(self, rows: int, capacity: int) -> LatentPlan:
        call, keys = self._call, self._most_keys(capacity, KEYS)
        splits = call.num_splits if max_logits_of(call) is None else 1
        return plans.plan_latent(call.gpu, self._entries, rows, self._heads, keys, splits, call.batch_invariant)

    def _bind(self, tiling: Tiling, in_parts: bool) -> Launch:
        head_blocks = ceil_div(self._heads, tiling.tile_m)
        sizes = {"kv_heads": 1, "group": self._heads, "head_blocks": head_blocks}
        slots = PARAMS.slots(self._fields | sizes | self._reduction.targets(in_parts)._asdict())
        kernel = latent_kernel(tiling, self._stored, self._lookup, self._call.q.dtype)
        notes = None if in_parts else {"reduce": "none needed"}
        return Launch(self._call, "attend", kernel, slots, [COUNT * head_blocks * given("splits")], notes=notes)

    def plan(self, sizes: Sizes) -> list[Step]:
        plan = self._plan(sizes.rows, self._capacity(sizes))
        passes = self._reduction.passes(sizes.rows, plan.splits)
        each_pass = [{"offset": offset, "count": count, "splits": plan.splits} for offset, count in passes]
        return self._reduction.steps(self._launch(plan.tiling, plan.splits > 1), plan, plan.splits, each_pass)

    def variants(self) -> Iterable[Launch]:
        call = self._call
        tilings = plans.tilings_for(self._entries, self._heads)[-1 if call.batch_invariant else 0 :]
        tilings += [one._replace(read_once=True) for one in tilings if self._heads <= one.tile_m]
        most = 1 if max_logits_of(call) else call.num_splits or plans.MOST_SPLITS
        return {self._launch(one, False) for one in tilings} | self._reduction.variants(
            range(min(most, plans.MOST_SPLITS) + 1)
        )


BACKEND = Backend("portable", PortableLatent, declines)
