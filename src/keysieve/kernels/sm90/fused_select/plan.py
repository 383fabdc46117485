"""When to filter by a threshold, and in how much scratch, as a pure function of shapes and device facts."""

import math
from typing import NamedTuple

from keysieve.kernels.common.passes import ALLOCATOR_SLACK, rows_that_fit, scratch_width
from keysieve.kernels.common.token_selection import rows_per_pass
from keysieve.kernels.sm90.token_scores.plan import SAMPLE_STRIDE
from keysieve.kernels.topk.plan import MAX_SAMPLE_VECTORS, MAX_THREADS, SCORES_PER_THREAD, TopkPlan, longest_list
from keysieve.runtime.checks import MAX_K
from keysieve.runtime.gpu import Gpu
from keysieve.runtime.sizes import ceil_div

# It is for capacities from MIN_KEYS whose score matrix would take MIN_PASSES or more.
MIN_KEYS, MIN_PASSES = 1 << 17, 2
# A threshold costs time on rows shorter than MIN_BUFFER, and saves it on rows longer than MAX_BUFFER.
MIN_BUFFER, MAX_BUFFER = 28 << 10, 96 << 10
DEVIATIONS = 4  # by which a threshold lies past the winners that a sample should hold
SAMPLES_AT = 4  # floats into a buffer: behind the list's count, and aligned
_TOO_LITTLE_SCRATCH = "it needs more scratch_bytes"
_SPARE_FLOATS = 1 << 20  # torch may round a large tensor up by 1 MiB

# Samples are few and fallbacks rare, so one plan serves each at any size.
AMONG_SAMPLES = TopkPlan(256, 256 * SCORES_PER_THREAD, sample_vectors=MAX_SAMPLE_VECTORS, pdl=True, release_early=True)
FALLBACK = TopkPlan(MAX_THREADS, longest_list(MAX_K), cluster=8, sample_vectors=MAX_SAMPLE_VECTORS)


class FusedPlan(NamedTuple):
    """A pass takes `rows` rows, with `buffer` floats each. Then `fallback_rows` rows of the capacity reuse those."""

    rows: int
    buffer: int
    fallback_rows: int

    def describe(self) -> str:
        return f"{self.fallback_rows} clusters for wrong thresholds; rows beyond {self.buffer:,} keys are filtered"


def threshold_rank(k: int, deviations: int = DEVIATIONS) -> int:
    """The rank in a row's sample to threshold at.

    It is well past the winners that the sample should hold, or as far from those as from the end of the list's room.
    """
    winners = k / SAMPLE_STRIDE
    halfway = (math.sqrt(winners) + math.sqrt(longest_list(k) / SAMPLE_STRIDE)) ** 2 / 4
    return math.ceil(min(winners + deviations * math.sqrt(winners) + (deviations - 2) ** 2, halfway))


def plan_fused(
    gpu: Gpu, rows: int, capacity: int, k: int, query_bytes: int, scratch_bytes: int, min_keys: int | None = None
) -> FusedPlan | str:
    """Or why there is none."""
    min_keys = MIN_KEYS if min_keys is None else min_keys
    if capacity < min_keys or ceil_div(rows, rows_per_pass(rows, capacity, query_bytes, scratch_bytes)) < MIN_PASSES:
        return f"it takes capacities from {min_keys:,} keys whose scores do not fit in the scratch"
    width, samples = scratch_width(capacity), SAMPLES_AT + scratch_width(capacity // SAMPLE_STRIDE)
    least = max(MIN_BUFFER, 2 * longest_list(k), FALLBACK.tile, samples)
    own = query_bytes + 4 * (
        2 * threshold_rank(k) + 3
    )  # its best samples and their strata, its request, and two lengths
    if scratch_bytes < 4 * least + own + ALLOCATOR_SLACK:
        return _TOO_LITTLE_SCRATCH
    step = rows_that_fit(rows, 4 * least + own, capacity, scratch_bytes)
    floats = (scratch_bytes - ALLOCATOR_SLACK - step * own) // 4
    fallback_rows = min(floats // width, step, gpu.clusters_at_once(FALLBACK.cluster))
    buffer = max(least, min(MAX_BUFFER, width, (floats - _SPARE_FLOATS) // step // 4 * 4))
    return FusedPlan(step, buffer, fallback_rows) if fallback_rows else _TOO_LITTLE_SCRATCH
