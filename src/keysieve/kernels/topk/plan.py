"""The top-k launch configuration, as a pure function of shapes and device facts."""

import functools
import itertools
from typing import NamedTuple

from keysieve.runtime.checks import MAX_KEYS
from keysieve.runtime.gpu import Gpu
from keysieve.runtime.sizes import ceil_div, power_of_two_above, power_of_two_below

SCORES_PER_THREAD = 16
MIN_THREADS, MAX_THREADS = 32, 512
MAX_FINALISTS = 256
MAX_SAMPLE_VECTORS = 4
ROOM_PER_SAMPLE = 48  # a sampled score may stand for at most this share of the list's room beyond k
KEYS_PER_CLUSTER_CTA = 2048  # the fewest that are worth a CTA of a cluster
PORTABLE_CLUSTER = 8
HINT_FROM_LENGTH_PER_K = 16  # on shorter rows, reading the hint is too much of the work

OUTLIER_KEYS_PER_CTA = 98304  # below this, a second launch costs more than it saves
OUTLIER_SHARES = 3  # an outlier would give its CTAs this many times an SM's share of the batch
OUTLIER_MAX_ROWS = 1024
OUTLIER_MAX_CLUSTER = 2
MARKED_FLOOR, MARKED_FROM_WIDTH = 49152, 98304  # the launch costs 1.3 µs even where no row is that long

# A thread's registers are capped so that an SM holds this many.
STREAMED_THREADS_PER_SM, RESIDENT_THREADS_PER_SM = 1024, 1280


class TopkPlan(NamedTuple):
    """One launch. The fields are the constants of the same meaning in config.cuh, or else parameters."""

    threads: int
    survivors: int = 0
    cluster: int = 1
    sample_vectors: int = 1
    guess: bool = True
    hinted: bool = False
    evict_first: bool = False
    pdl: bool = False
    release_early: bool = False
    threads_per_sm: int = STREAMED_THREADS_PER_SM
    outliers: "Outliers | None" = None
    marked_floor: int = 0  # if given, longer rows are marked by a launch before, as marks.cuh describes

    @property
    def tile(self) -> int:
        return self.threads * SCORES_PER_THREAD

    @property
    def fixed_shared_bytes(self) -> int:
        """The size of `SharedStorage` in scope.cuh."""
        histogram, hinted = 16 * self.threads, 2 * self.threads
        finalists, entries = 8 * min(self.threads, MAX_FINALISTS), 8 * (self.survivors + 2)
        inbox = 8 * (2 * self.cluster * 32 if self.cluster > 1 else 2)
        per_warp, scalars = 8 * 4 * 32, 80
        return histogram + finalists + per_warp + inbox + hinted + entries + scalars

    def shared_bytes(self, k: int) -> int:
        return self.fixed_shared_bytes + 4 * k

    def describe(self) -> str:
        if not self.survivors:
            return f"resident, {self.threads} threads a row"
        scope = f"{self.threads} threads a row" if self.cluster == 1 else f"clusters of {self.cluster}"
        return f"streamed, {scope}{', long ones marked first' * bool(self.marked_floor)}" + (
            f", outliers in clusters of {self.outliers.plan.cluster}" if self.outliers else ""
        )


class Outliers(NamedTuple):
    """A second launch of persistent clusters, for rows longer than `floor` and than the batch's keys / `divisor`."""

    plan: TopkPlan
    clusters: int
    floor: int
    divisor: int


def _sample_vectors(width: int, k: int, threads: int, cluster: int) -> int:
    """At least what `Sample` in threshold.cuh asks for on a row of this width."""
    room = threads * SCORES_PER_THREAD * min(cluster, 2)
    return 1 if width <= (room - k) // ROOM_PER_SAMPLE * 4 * threads else MAX_SAMPLE_VECTORS


def _widest_cluster(gpu: Gpu) -> tuple[int, int]:
    """Its size, and how many run at once with an SM for each CTA."""
    return gpu.widest_cluster, gpu.clusters_at_once(gpu.widest_cluster)


def _many(gpu: Gpu, rows: int) -> bool:
    """Whether CTAs of the largest size would need more than one wave."""
    return rows > 2 * gpu.multiprocessors


def _threads_for(k: int) -> int:
    """A CTA whose list is well above k."""
    return 256 if k <= 1024 else MAX_THREADS


def _scope(gpu: Gpu, rows: int, width: int, k: int) -> tuple[int, int]:
    """The CTAs for a row, and their threads."""
    if _many(gpu, rows):
        # Small CTAs overlap each other's serial steps, if their list is still well above k.
        return 1, 128 if k <= 512 and width <= 16384 else _threads_for(k)
    if not gpu.uses("clusters"):
        return 1, MAX_THREADS
    widest, at_once = _widest_cluster(gpu)
    cluster = min(power_of_two_below(gpu.multiprocessors // rows), widest if rows <= at_once else PORTABLE_CLUSTER)
    cluster = min(cluster, power_of_two_above(ceil_div(width, KEYS_PER_CLUSTER_CTA)))
    doubled_up = cluster > 2 and rows * cluster > widest * at_once  # some SMs will hold two CTAs
    small = cluster > 1 and k <= 2048 and width <= cluster * (8192 if doubled_up else 4096)
    return cluster, 256 if small else MAX_THREADS


def _outliers(gpu: Gpu, rows: int, width: int, cluster: int) -> Outliers | None:
    floor = OUTLIER_KEYS_PER_CTA * cluster
    if not gpu.uses("clusters") or cluster > OUTLIER_MAX_CLUSTER or rows > OUTLIER_MAX_ROWS or width <= 2 * floor:
        return None
    size, at_once = _widest_cluster(gpu)
    survivors = MAX_THREADS * SCORES_PER_THREAD
    plan = TopkPlan(MAX_THREADS, survivors, size, MAX_SAMPLE_VECTORS, pdl=True, threads_per_sm=MAX_THREADS)
    return Outliers(plan, at_once, floor, max(2, gpu.multiprocessors // (OUTLIER_SHARES * cluster)))


def marks_long_rows(gpu: Gpu, rows: int, width: int) -> bool:
    return not gpu.uses("clusters") and 2 * rows <= gpu.multiprocessors and width > MARKED_FROM_WIDTH


def mark_words(width: int) -> int:
    """For a row's `Marks`."""
    tile = MAX_THREADS * SCORES_PER_THREAD
    return 4 + ceil_div(width, tile) * tile // 32


def _streamed(gpu: Gpu, rows: int, width: int, k: int, has_hint: bool, cluster: int, threads: int) -> TopkPlan:
    plan = TopkPlan(
        threads,
        threads * SCORES_PER_THREAD,
        cluster,
        _sample_vectors(width, k, threads, cluster),
        hinted=has_hint and cluster == 1 and width >= HINT_FROM_LENGTH_PER_K * k,
        evict_first=_many(gpu, rows),
        pdl=gpu.uses("PDL"),
        release_early=cluster > 1,  # on a GPU about to be full, early CTAs would crowd onto the few free SMs
    )
    fit = STREAMED_THREADS_PER_SM if gpu.large_smem else threads * gpu.ctas_that_fit(plan.shared_bytes(k))
    return plan._replace(threads_per_sm=min(fit, STREAMED_THREADS_PER_SM))


def longest_list(k: int) -> int:
    """The entries that any plan of `plan_filtered` can hold."""
    return SCORES_PER_THREAD * _threads_for(k)


def plan_filtered(gpu: Gpu, rows: int, width: int, k: int, has_hint: bool = False) -> TopkPlan:
    """For rows of at most `width` scores, among longer ones that come as lists."""
    threads = _threads_for(k) if _many(gpu, rows) else MAX_THREADS
    return _streamed(gpu, rows, width, k, has_hint, 1, threads)._replace(release_early=True)


def plan_topk(gpu: Gpu, rows: int, width: int, k: int, has_hint: bool = False) -> TopkPlan:
    """`width` is the longest that a row can be; the live lengths stay on the device."""
    cluster, threads = _scope(gpu, rows, width, k)
    one_tile = max(MIN_THREADS, power_of_two_above(ceil_div(max(width, k), SCORES_PER_THREAD)))
    threshold_pays = _many(gpu, rows) and one_tile > threads and width >= 8 * k
    if one_tile <= MAX_THREADS and not threshold_pays:
        few = gpu.uses("PDL") and 2 * rows <= gpu.multiprocessors
        return TopkPlan(one_tile, pdl=gpu.uses("PDL"), release_early=few, threads_per_sm=RESIDENT_THREADS_PER_SM)
    plan = _streamed(gpu, rows, width, k, has_hint, cluster, threads)
    if marks_long_rows(gpu, rows, width):
        return plan._replace(marked_floor=MARKED_FLOOR, hinted=False, threads_per_sm=MAX_THREADS)
    outliers = _outliers(gpu, rows, width, cluster)
    return plan if outliers is None else plan._replace(outliers=outliers, release_early=True)


def edges(k: int, most: int) -> set[int]:
    """Widths up to `most` that lie at an end of every range over which a plan for k stays the same."""
    steps = [*(1 << bits for bits in range(MAX_KEYS.bit_length())), 8 * k, HINT_FROM_LENGTH_PER_K * k]
    return {min(step + side, most) for step in steps for side in (-1, 0, 1)}


@functools.cache
def every_plan(gpu: Gpu, k: int, has_hint: bool, most: int = MAX_KEYS) -> frozenset[TopkPlan]:
    """All that `plan_topk` gives for rows of at most `most` scores."""
    rows = [*range(1, gpu.multiprocessors + 2), 2 * gpu.multiprocessors + 1, OUTLIER_MAX_ROWS + 1]
    return frozenset(plan_topk(gpu, *shape, k, has_hint) for shape in itertools.product(rows, edges(k, most)))
