"""A benchmark case, and how it is timed."""

import contextlib
import json
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
import typer

from keysieve import Batch
from keysieve.runtime.operation import forget
from keysieve.runtime.sizes import ceil_div
from keysieve.testing.outcome import LIMITS, Outcome, elapsed, relative_error

Calls = Sequence[Callable[[], object]]

# Ceilings measured on an H100 SXM, per microsecond: a device copy, and large bf16 and FP8 matrix products.
BYTES, BF16_FLOP, FP8_FLOP = 3.0e6, 0.8e9, 1.39e9
PAGE_SIZE = 64


def require(condition: bool, what: str) -> None:
    if not condition:
        raise AssertionError(f"wrong result: {what}")


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("error: the benchmarks need an NVIDIA GPU")


def chosen(kind: str, names: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """Those named on a command line, or by default all."""
    if unknown := set(names or ()) - set(known):
        raise typer.BadParameter(f"no {kind} is named {', '.join(unknown)}; there are {', '.join(known)}")
    return list(names or known)


def require_within_limits(found: Outcome) -> None:
    require(bool(found.errors), "nothing was compared")
    require(all(error <= LIMITS[name] for name, error in found.errors.items()), str(found.errors))


def require_alike(theirs: torch.Tensor, ours: torch.Tensor) -> None:
    """Shows that a peer was given the same problem."""
    error = relative_error(theirs, ours)
    require(error < 0.05, f"the peer's is off by {error}")


def microseconds(calls: Calls) -> float:
    """The time of one call: the median of 7 replays, after 2 warm ones, of a graph that cycles through `calls`."""
    for call in calls:
        call()
    repeats = max(len(calls), 20 if elapsed(calls[0])[1] <= 1000 else 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for turn in range(repeats):
            calls[turn % len(calls)]()
    replays = [elapsed(graph.replay)[1] for _ in range(9)]
    return round(statistics.median(replays[2:]) / repeats, 1)


@contextlib.contextmanager
def without_default_device() -> Iterator[None]:
    """One would intercept every torch function, the peers' too."""
    device = torch.get_default_device()
    torch.set_default_device(None)
    try:
        yield
    finally:
        torch.set_default_device(device)


def host_microseconds(calls: Calls) -> float:
    """The host's time for one call: the median of 25 bursts, each too short to fill the GPU's queue and wait for it."""
    burst, times = [calls[turn % len(calls)] for turn in range(128)], []
    with without_default_device():
        for _ in range(2 + 25):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for call in burst:
                call()
            times.append((time.perf_counter() - began) * 1e6 / len(burst))
    return round(statistics.median(times[2:]), 1)


@dataclass
class Case:
    """`check` raises if our result is wrong. Each of `others` makes its calls, or raises ImportError."""

    shape: str
    calls: Calls
    check: Callable[[], None]
    floor: float | None = None
    others: dict[str, Callable[[], Calls]] = field(default_factory=dict)
    timer: Callable[[Calls], float] = microseconds


def write_rows(path: Path, rows: Sequence[dict]) -> None:
    path.write_text("[\n" + ",\n".join(f" {json.dumps(row)}" for row in rows) + "\n]\n")


def rotation(bytes_read: int) -> range:
    """Copies of a cache to take in turn: enough that 200 MB are read before one comes round again, but at most 48."""
    return range(min(48, int(200e6 // bytes_read) + 1))


def shuffled_table(requests: int, length: int, page_size: int = PAGE_SIZE) -> torch.Tensor:
    return torch.randperm(requests * ceil_div(length, page_size), dtype=torch.int32).view(requests, -1)


def full_batch(requests: int, length: int, page_size: int = PAGE_SIZE) -> Batch:
    return Batch(shuffled_table(requests, length, page_size), torch.full((requests,), length, dtype=torch.int32))


def filled(cache):
    """The cache, with unit-normal keys in every slot."""
    for slots in torch.arange(len(cache.buffer) * cache.page_size).split(1 << 20):
        cache.write(slots, torch.randn(len(slots), cache.dim, dtype=torch.bfloat16))
    return cache


def each(function: Callable, items: Sequence) -> Calls:
    return [lambda item=item: function(item) for item in items]


def in_turn(first: Calls, second: Calls) -> Calls:
    return each(lambda pair: (pair[0](), pair[1]()), list(zip(first, second, strict=True)))


@contextlib.contextmanager
def replanned(module: object, **settings: object) -> Iterator[None]:
    """Calls inside are planned with these of the module's names replaced."""
    forget()
    with mock.patch.multiple(module, **settings):
        yield
    forget()


def under(call: Callable[[], object], module: object, **settings: object) -> Callable[[], None]:
    def run() -> None:
        with replanned(module, **settings):
            call()

    return run
