"""The top-k launch configuration, as a pure function of shapes and device facts."""

import functools
from dataclasses import dataclass

from keysieve.runtime.device import Gpu
from keysieve.runtime.sizes import ceil_div, power_of_two_above, power_of_two_below

SCORES_PER_THREAD = 16
MAX_THREADS = 512
MAX_CLUSTER = 16
POOL = 8
POOL_FROM_WIDTH = 262144
POOL_UP_TO_ROWS = 1024
HINT_FROM_WIDTH_PER_K = 16


@dataclass(frozen=True)
class TopkPlan:
    """The fields are the constants of the same meaning in config.cuh."""

    threads: int
    survivors: int = 0
    cluster: int = 1
    pooled: bool = False
    sample_vectors: int = 1
    guess: bool = True
    hinted: bool = False
    dependent: bool = False
    threads_per_sm: int = 1024

    @property
    def tile(self) -> int:
        return self.threads * SCORES_PER_THREAD

    @property
    def fixed_shared_bytes(self) -> int:
        """The size of `Shared` in team.cuh."""
        inbox = 512 * self.cluster if self.cluster > 1 else 16
        return 18 * self.threads + 8 * min(self.threads, 256) + inbox + 8 * self.survivors + 1120

    def shared_bytes(self, k: int) -> int:
        return self.fixed_shared_bytes + 4 * min(k, self.tile)

    def blocks(self, rows: int) -> int:
        return self.cluster * (ceil_div(rows, self.cluster) if self.pooled else rows)

    def describe(self) -> str:
        if not self.survivors:
            return f"resident, {self.threads} threads a row"
        if self.cluster == 1:
            return f"streamed, {self.threads} threads a row"
        return f"streamed, {'pooled ' if self.pooled else ''}clusters of {self.cluster}"


def _sample_vectors(width: int, k: int, threads: int, survivors: int) -> int:
    """The most that `Sample` in guess.cuh asks for on a row of this width."""
    sparsest = (survivors - k) // 48 * 4 * threads
    return min(4, power_of_two_above(ceil_div(width, sparsest)))


@functools.lru_cache(maxsize=4096)
def plan_topk(gpu: Gpu, rows: int, width: int, k: int, has_hint: bool = False) -> TopkPlan:
    """`width` is the longest that a row can be; the live lengths stay on the device."""
    one_tile = max(32, power_of_two_above(ceil_div(width, SCORES_PER_THREAD)))
    if one_tile <= MAX_THREADS:
        return TopkPlan(one_tile, dependent=gpu.tuned)

    # Small blocks overlap each other's serial steps, but need enough rows, and a list well above k.
    many = rows > 2 * gpu.multiprocessors
    threads = 256 if many and k <= 1024 and width <= 65536 else MAX_THREADS
    survivors = threads * SCORES_PER_THREAD

    cluster, pooled = 1, False
    if gpu.tuned:
        by_work = power_of_two_above(ceil_div(width, threads * SCORES_PER_THREAD))
        cluster = min(power_of_two_below(gpu.multiprocessors // rows), by_work, MAX_CLUSTER)
        if cluster == 1 and width >= POOL_FROM_WIDTH and rows <= POOL_UP_TO_ROWS:
            cluster, pooled = POOL, True

    hinted = has_hint and (cluster == 1 or pooled) and width >= HINT_FROM_WIDTH_PER_K * k
    vectors = _sample_vectors(width, k, threads, survivors)
    return TopkPlan(threads, survivors, cluster, pooled, vectors, hinted=hinted, dependent=gpu.tuned)
