"""The launches of a bundled call: unite the lists, attend to the unions, and attend for the rows that are left."""

import functools
from collections.abc import Iterable

import torch

from keysieve.ops.attention.sm90.bundles import plan as plans
from keysieve.ops.attention.sm90.bundles.plan import Bundling
from keysieve.ops.attention.sm90.launch import HopperAttention, entries_of, source_fields
from keysieve.ops.attention.sm90.plan import BUNDLES_PER_BLOCK, Tiling, persistent_tiling, rows_at_once
from keysieve.ops.attention.sources import sources_of
from keysieve.runtime import params
from keysieve.runtime.backends import Call
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.params import WORD
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import Sizes, given

_BUNDLES = given("bundles")

PARAMS = params.Struct(
    "UNITE",
    list=params.integers(2),
    lengths=params.integers(1),
    united=params.matrix("int"),  # a line for each bundle, padded with -1 to whole tiles
    masks=params.matrix("u32"),  # for each of those tiles and each 8 lines, a bit for each key
    verdicts=params.pointer("Verdict"),
    rows=WORD,
    k=WORD,
    slots=WORD,  # in the cache
)


@functools.cache
def unite_kernel(bundling: Bundling, integer: str) -> CudaKernel:
    defines: dict[str, int | str] = {
        **PARAMS.defines,
        "INTEGER": integer,
        "BUNDLE": bundling.size,
        "ROOM": bundling.room,
        "CELLS": bundling.cells,
        "THREADS": plans.THREADS,
        "BLOCKS_PER_SM": 3,
        "WORTH_PERCENT": plans.WORTH_PERCENT,
        "SHARED_BYTES": bundling.shared_bytes,
    }
    program = Program.of("ops/attention/sm90/bundles/unite.cu", "keysieve_unite", defines)
    return CudaKernel(program, plans.THREADS, bundling.shared_bytes, pdl=True)


class BundledAttention(HopperAttention):
    """A prepared `sparse_attention`, which bundles the rows when they are many."""

    def __init__(self, call: Call, bundling: Bundling) -> None:
        super().__init__(call)
        (source,), self._bundling = sources_of(call), bundling
        self._scratch = scratch = Scratch(call.device)
        united = scratch.take(torch.int32, _BUNDLES, bundling.room)
        shared = {
            "masks": scratch.take(torch.int32, _BUNDLES, bundling.mask_words),
            "verdicts": scratch.take(torch.uint8, _BUNDLES, plans.VERDICT_BYTES),
        }
        lists = {"list": source.listed, "lengths": source.lengths, "united": united}
        sizes = {"rows": call.q.shape[0], "k": source.k, "slots": source.keys.shape[0] * source.page_size}
        kernel = unite_kernel(bundling, self._lookup.integer)
        self._unite = Launch(call, "unite", kernel, PARAMS.slots(lists | sizes | shared), [_BUNDLES])

        lookup = self._lookup._replace(bundle=bundling.size)
        unions = {"sources": [source_fields(source._replace(listed=united, lengths=None))], **shared}
        wide = persistent_tiling(self._entries)
        self._together = self._bind(wide, 1, False, lookup._replace(integer="int"), "attend together", unions)
        self._alone = functools.cache(lambda tiling: self._bind(tiling, 1, False, lookup, more=shared))

    def _narrow(self, rows: int) -> Tiling | None:
        plan = self._plan(rows, 0)
        return plan.tiling if plan.splits == 1 and self._bundling.takes(rows) else None

    def plan(self, sizes: Sizes) -> list[Step]:
        rows, bundling = sizes.rows, self._bundling
        if (tiling := self._narrow(rows)) is None:
            return super().plan(sizes)
        bundles, alone = ceil_div(rows, bundling.size), self._alone(tiling)
        blocks = rows_at_once(self._call.gpu, max(bundles, self._call.gpu.multiprocessors), 1, BUNDLES_PER_BLOCK)
        values = {"bundles": bundles, "offset": 0, "splits": 1}
        return [
            *self._scratch.steps(bundles=bundles),
            (self._unite.bind(bundles=bundles), self._unite, bundling),
            (self._together.bind(count=bundles, at_once=blocks, **values), self._together, None),
            (alone.bind(count=rows, at_once=rows, **values), alone, self._plan(rows, 0)),
        ]

    def variants(self) -> Iterable[Launch]:
        tiling = self._narrow(plans.LEAST_ROWS)
        return {*super().variants(), *((self._unite, self._together, self._alone(tiling)) if tiling else ())}


def prepare(call: Call) -> HopperAttention:
    """Which rows share a bundle changes their bits, so none do under `batch_invariant`."""
    source, *more = sources_of(call)
    bundling = plans.plan_bundles(entries_of(source), call.q.shape[1], source.k)
    return HopperAttention(call) if more or call.batch_invariant or not bundling else BundledAttention(call, bundling)
