"""The fp32 partial results of attention whose keys are split across CTAs, and their reduction."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from keysieve.kernels.common.passes import passes
from keysieve.kernels.common.sources import is_flash_mla
from keysieve.kernels.portable.merge import merger, split_block
from keysieve.runtime.backends import Call
from keysieve.runtime.launch import Described, Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.sizes import ceil_div
from keysieve.runtime.symbols import COUNT, OFFSET, STEP, Operand, given

PARTIALS_BYTES = 256 << 20
_INVARIANT_KEYS_PER_SPLIT = 256
_INVARIANT_MAX_SPLITS = 16


def invariant_splits(keys: int) -> int:
    """The splits under `batch_invariant`, from a bound on a row's keys that does not depend on the batch."""
    return min(ceil_div(keys, _INVARIANT_KEYS_PER_SPLIT), _INVARIANT_MAX_SPLITS)


def rows_per_pass(rows: int, heads: int, value_dim: int, parts: int) -> int:
    return rows if parts == 1 else min(rows, max(1, PARTIALS_BYTES // (parts * heads * (value_dim + 1) * 4)))


class Targets(NamedTuple):
    """Where a kernel writes a pass's `out` [rows, heads, parts, dim] and `lse`, and the sinks that it applies."""

    out: Operand
    lse: Operand
    sinks: Operand | None


class Reduction:
    """Takes a call's rows in passes. A kernel that leaves several parts of each is followed by the reduce."""

    def __init__(self, call: Call, out: Operand) -> None:
        _, self._heads, self._dim = out.shape
        self._scratch, out, lse = Scratch(call.device), out.skip(OFFSET), call.out.lse.skip(OFFSET)
        outs = self._scratch.take(torch.float32, STEP, self._heads, given("parts"), self._dim)
        lses = self._scratch.take(torch.float32, STEP, self._heads, given("parts"))
        self._whole = Targets(out.permute(0, 1, None, 2), lse.permute(0, 1, None), call.sinks)
        self._partial = Targets(outs, lses, None)
        parts = (outs.permute(2, 0, 1, 3), lses.permute(2, 0, 1))
        self._merger = functools.cache(
            lambda block: merger(call, COUNT, block, parts, call.sinks, math.e, (out, lse), is_flash_mla(call))
        )

    def targets(self, in_parts: bool) -> Targets:
        return self._partial if in_parts else self._whole

    def passes(self, rows: int, parts: int) -> list[tuple[int, int]]:
        return passes(rows, rows_per_pass(rows, self._heads, self._dim, parts))

    def steps(self, launch: Launch, plan: Described, parts: int, each_pass: list[dict[str, int]]) -> list[Step]:
        """`each_pass` holds the values that `launch` needs, with an offset and a count from `passes`."""
        if parts == 1:
            return [(launch.bind(**each_pass[0]), launch, plan)]
        merge, steps = self._merger(split_block(parts)), self._scratch.steps(step=each_pass[0]["count"], parts=parts)
        for values in each_pass:
            values["parts"] = parts
            steps += (launch.bind(**values), launch, plan), (merge.bind(**values), merge, None)
        return steps

    def variants(self, parts: Iterable[int]) -> set[Launch]:
        return {self._merger(split_block(count)) for count in parts if count > 1}
