"""Running the trials on many streams at once, beside kernels that are not ours."""

import functools
import itertools
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

from keysieve.runtime import compiler, device
from keysieve.runtime.launch import Launch
from keysieve.testing.kernels import launches_by_kernel
from keysieve.testing.soak.cases import Case
from keysieve.testing.soak.inputs import Caches, normal
from keysieve.testing.soak.trials import MODES, Trial

Job = tuple[torch.cuda.Stream, Callable[[], object]]
_ROUND_SECONDS, _MOST_REPLAYS = 2e-3, 24  # of each trial's graph, in a round
_NEIGHBOURS_TURNS = 24


def trials_of(cases: Sequence[Case], draws: int = 2) -> Iterator[Trial]:
    """On torch's default device."""
    caches, gpu = Caches(), device.gpu_of(torch.get_default_device())
    for case in cases:
        calls = [case.make(caches, *case.options) for _ in range(draws)]
        yield Trial(case.name, calls)
        if case.portable_too and gpu is not None and gpu.large_smem:
            yield Trial(case.name, calls, portable=True)


def launches_of(trials: Sequence[Trial]) -> list[Launch]:
    """One for each kernel that they take. It launches none."""
    found = {kernel: launch for trial in trials for kernel, launch in launches_by_kernel(trial.call).items()}
    return list(found.values())


def compile_side_by_side(launches: Sequence[Launch]) -> Iterator[object]:
    """Yields as each is done."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        builds = {pool.submit(compiler.binary_of, one.kernel, one.target.gpu.target): one for one in launches}
        yield from (builds[build].loaded for build in as_completed(builds))


def _neighbours() -> list[Callable[[], object]]:
    """Kernels that take whole SMs, that take the memory's bandwidth, and that are small enough to share our SMs."""
    square, large, small = normal(4096, 4096), normal(1 << 26), torch.randn(2048, 2048)
    return [lambda: square @ square, large.clone, lambda: small.softmax(1), lambda: small.cumsum(0), small.sort]


class Soak:
    """Each trial keeps to one stream, whose graphs share their memory."""

    def __init__(self, streams: int) -> None:
        self._lanes = itertools.cycle(
            [(torch.cuda.Stream(priority=-(number % 2)), torch.cuda.graph_pool_handle()) for number in range(streams)]
        )
        self._jobs: list[Job] = [(torch.cuda.Stream(), one) for one in _neighbours()] * _NEIGHBOURS_TURNS
        self._shares: dict[Trial, tuple[int, int]] = {}  # a round's runs in each of MODES
        self._order = random.Random(0)

    def add(self, trial: Trial) -> None:
        """While the GPU is quiet."""
        (stream, pool), graph = next(self._lanes), torch.cuda.CUDAGraph()
        trial.run_quietly()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            trial.compare(MODES[0])
        for _ in range(2):  # the first also uploads the graph
            start = time.perf_counter()
            graph.replay()
            torch.cuda.synchronize()
            trial.runs[MODES[0]] += 1
        replays = max(1, min(_MOST_REPLAYS, round(_ROUND_SECONDS / (time.perf_counter() - start))))
        self._shares[trial] = replays, 1
        self._jobs += [(stream, graph.replay)] * replays + [(stream, functools.partial(trial.compare, MODES[1]))]

    def run_a_round(self) -> None:
        """Every job, in a new order."""
        self._order.shuffle(self._jobs)
        for stream, job in self._jobs:
            with torch.cuda.stream(stream):
                job()
        torch.cuda.synchronize()
        for trial, shares in self._shares.items():
            for mode, share in zip(MODES, shares, strict=True):
                trial.runs[mode] += share
