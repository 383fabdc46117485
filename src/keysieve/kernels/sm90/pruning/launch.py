"""Fused selection with three more launches: a bound for each row, the keys that pass it, and their scores.

The usual scorer then takes the rows that got no list. So the same keys pass each row's threshold either way.
"""

import functools
from collections.abc import Iterable

import torch

from keysieve.formats.fp8_index import FP8_INDEX
from keysieve.kernels.sm90.fused_select import launch as fused
from keysieve.kernels.sm90.fused_select.plan import FusedPlan, plan_fused, threshold_rank
from keysieve.kernels.sm90.pruning import plan as plans
from keysieve.kernels.sm90.token_scores import launch as scorer
from keysieve.kernels.sm90.token_scores.plan import DIM, KEYS, Tiling
from keysieve.runtime.backends import Backend, Call
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.symbols import COUNT, STEP, Operand, Sizes, given

_FORMATS = FP8_INDEX.name, "e4m3", "bf16"


@functools.cache
def pruning_kernel(full: Tiling, variant: scorer.Variant) -> CudaKernel:
    """For the mode "bound" or "listed". Behind the scorer's shared memory, each key of each stage has some bytes."""
    if variant.mode == "bound":
        tiling, name, key_bytes = plans.bound_tiling(full.keys), "token_bound", 8
        variant, shared_bytes = variant._replace(given_heads=0), tiling.shared_bytes
    else:
        tiling, name, key_bytes, shared_bytes = full._replace(shared_tiles=False), "listed_score", 4, full.claimed_bytes
    defines = scorer.score_defines(tiling, variant) | {"LIST_ROWS": full.rows, "STAGED": full.staged, "READ_ONCE": 0}
    program = Program.of(f"kernels/sm90/pruning/{variant.mode}.cu", f"keysieve_{name}", defines)
    return CudaKernel(program, tiling.threads, shared_bytes + tiling.stages * KEYS * key_bytes, pdl=True)


def fold_kernel(full: Tiling, variant: scorer.Variant, k: int) -> CudaKernel:
    shared_bytes = plans.fold_shared_bytes(full.heads)
    defines = scorer.score_defines(full, variant) | {"FOLD_WARPS": plans.FOLD_WARPS, "FOLD_BYTES": shared_bytes}
    defines |= {
        "THRESHOLD_RANK": threshold_rank(k),
        "ROW_PERCENT": plans.ROW_PERCENT,
        "LIST_PERCENT": plans.LIST_PERCENT,
        "ALIKE_PERCENT": plans.ALIKE_PERCENT,
    }
    program = Program.of("kernels/sm90/pruning/fold.cu", "keysieve_fold_heads", defines)
    return CudaKernel(program, 32 * plans.FOLD_WARPS, shared_bytes, pdl=True)


class PrunedSelection(fused.FusedSelection):
    least_rows_per_request = plans.BOUND_ROWS
    scorer_mode = "unlisted"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        inputs, sms = self._inputs, call.gpu.multiprocessors
        full = self._full = plans.full_tiling(inputs.heads, scorer.keys_of(call))
        columns = self.columns = self._scratch.take(inputs.q.dtype, STEP, plans.COLUMNS, DIM)
        fields = scorer.score_fields(inputs, columns) | self._thresholds
        fields |= {name: given(name) for name in ("first_request", "last_request", "list_room")}
        fields["tight_rank"] = threshold_rank(call.k, plans.DEVIATIONS)
        fields["row_requests"], fields["row_lengths"] = self._found
        slots, of_columns = (scorer.PARAMS.slots(fields | {"q": q}) for q in (inputs.q, columns))
        bound, listed = (scorer.Variant.of(mode, inputs) for mode in ("bound", "listed"))
        self._launches = [
            Launch(call, "fold heads", fold_kernel(full, bound, call.k), slots, [COUNT.ceil_div(plans.FOLD_WARPS)]),
            Launch(call, "bound", pruning_kernel(full, bound), of_columns, [sms]),
            Launch(call, "score lists", pruning_kernel(full, listed), slots, [sms]),
        ]

    def _more_fields(self) -> dict[str, Operand]:
        self.bounds = self._scratch.take(torch.int32, STEP, plans.BOUND_WORDS)
        return {"bounds": self.bounds, "any_promising": self._scratch.take(torch.int32, 1)}

    def _passes(self, sizes: Sizes, capacity: int) -> FusedPlan | str:
        call, inputs = self._call, self._inputs
        cache_bytes = sizes.pages * inputs.cache.buffer.byte_strides[0]
        reason = plans.declines(sizes.rows, inputs.batch.rows_per_request(sizes), cache_bytes)
        row_bytes = inputs.row_bytes + plans.row_bytes(self._full.keys)
        return reason or plan_fused(
            call.gpu, sizes.rows, capacity, call.k, row_bytes, call.scratch_bytes, plans.min_keys(self._full)
        )

    def _filter(self, sizes: Sizes, offset: int, count: int, buffer: int) -> list[Step]:
        values = {"offset": offset, "count": count, "buffer": buffer}
        values["list_room"] = plans.list_room(self._full, buffer, self._call.k)
        values |= scorer.requests_of(self._inputs.batch, sizes, offset, count)
        steps: list[Step] = [(launch.bind(**values), launch, None) for launch in self._launches]
        return steps + super()._filter(sizes, offset, count, buffer)

    def variants(self) -> Iterable[Launch]:
        return [*super().variants(), *self._launches]


def _declines(call: Call) -> str | None:
    if call.cache.format not in _FORMATS or call.q.shape[1] < plans.LEAST_HEADS or call.q.shape[2] != DIM:
        return f"it takes {plans.LEAST_HEADS} heads or more of {DIM} dims, on the formats {', '.join(_FORMATS)}"
    return scorer.declines(call)


BACKEND = Backend("sm90 pruned", PrunedSelection, _declines, scorer.NEEDS)
