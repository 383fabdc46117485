"""When to gate, and in how much scratch, as a pure function of shapes and device facts."""

import math
from typing import NamedTuple

from keysieve.ops.passes import ALLOCATOR_SLACK, rows_that_fit, scratch_width
from keysieve.ops.select_tokens.matrix import rows_per_pass
from keysieve.ops.token_scores.sm90.plan import SAMPLE_STRIDE
from keysieve.ops.topk.cuda.plan import MAX_SAMPLE_VECTORS, MAX_THREADS, SCORES_PER_THREAD, TopkPlan, longest_list
from keysieve.runtime.checks import MAX_K
from keysieve.runtime.device import Gpu
from keysieve.runtime.sizes import ceil_div

# Gating is for capacities from MIN_KEYS whose score matrix would take MIN_PASSES or more.
MIN_KEYS, MIN_PASSES = 1 << 17, 2
# A gate costs time on rows shorter than MIN_LINE, and saves it on rows longer than MAX_LINE.
MIN_LINE, MAX_LINE = 28 << 10, 96 << 10
SAMPLES_AT = 4  # floats into a line: behind the list's count, and aligned
_SPARE_FLOATS = 1 << 20  # torch may round a large tensor up by 1 MiB

# Samples are few and redone rows rare, so one plan serves each at any size.
AMONG_SAMPLES = TopkPlan(256, 256 * SCORES_PER_THREAD, sample_vectors=MAX_SAMPLE_VECTORS, pdl=True, release_early=True)
REDOING = TopkPlan(MAX_THREADS, longest_list(MAX_K), cluster=8, sample_vectors=MAX_SAMPLE_VECTORS)


class GatedPlan(NamedTuple):
    """A pass takes `rows` rows, with a line of `line` floats each. Then `redone` lines of the capacity reuse those."""

    rows: int
    line: int
    redone: int

    def describe(self) -> str:
        return f"{self.redone} clusters for rows whose gate proves wrong; rows beyond {self.line:,} keys are gated"


def gate_rank(k: int) -> int:
    """The rank in a row's sample to gate at.

    It is well past the winners that the sample should hold, or as far from those as from the end of the list's room.
    """
    winners = k / SAMPLE_STRIDE
    halfway = (math.sqrt(winners) + math.sqrt(longest_list(k) / SAMPLE_STRIDE)) ** 2 / 4
    return math.ceil(min(winners + 4 * math.sqrt(winners) + 4, halfway))


def plan_gated(gpu: Gpu, rows: int, capacity: int, k: int, query_bytes: int, scratch_bytes: int) -> GatedPlan | None:
    """None where gating does not pay."""
    if capacity < MIN_KEYS or ceil_div(rows, rows_per_pass(rows, capacity, query_bytes, scratch_bytes)) < MIN_PASSES:
        return None
    width, samples = scratch_width(capacity), SAMPLES_AT + scratch_width(capacity // SAMPLE_STRIDE)
    least = max(MIN_LINE, 2 * longest_list(k), REDOING.tile, samples)
    own = query_bytes + 4 * (2 * gate_rank(k) + 3)  # its best samples and their strata, its request, and two lengths
    if scratch_bytes < 4 * least + own + ALLOCATOR_SLACK:
        return None
    step = rows_that_fit(rows, 4 * least + own, capacity, scratch_bytes)
    floats = (scratch_bytes - ALLOCATOR_SLACK - step * own) // 4
    redone = min(floats // width, step, gpu.clusters_at_once(REDOING.cluster))
    line = max(least, min(MAX_LINE, width, (floats - _SPARE_FLOATS) // step // 4 * 4))
    return GatedPlan(step, line, redone) if redone else None
