"""How top-k's time depends on the scores, the live lengths and a hint."""

from collections.abc import Iterator
from pathlib import Path

import torch

import keysieve as ks
from benchmarks import scores as makers
from benchmarks.timing import Case, under
from benchmarks.topk import Problem
from keysieve.kernels.topk import plan as plans

# rows, length, k: resident, in clusters, and streamed by one block
SHAPES = [
    (1, 4096, 2048),
    (256, 7936, 2048),
    (8192, 2048, 512),
    (1, 20000, 2048),
    (1, 131072, 2048),
    (1, 1048576, 2048),
    (128, 65536, 2048),
    (1024, 17920, 1024),
]
HINTED_SHAPES = [(1024, 17920, 1024), (128, 65536, 2048), (4096, 131072, 2048)]


def input_cases(trace: Path | None) -> Iterator[Case]:
    for rows, width, k in SHAPES:
        kinds = {"normal": lambda *size: torch.randn(size), **makers.FITTED}
        if trace is not None:
            kinds["trace"] = lambda *size: makers.from_trace(trace, *size)
        for kind, make in (kinds | makers.hostile(k)).items():
            problem = Problem(make(rows, width), k)
            yield Case(f"{problem.name}: {kind}", [problem.run], problem.check)


def _length_case(name: str, lengths: list[int], k: int) -> Case:
    """Rows in a buffer 1M wide, beside the same number of scores in equal rows that fill their buffer."""
    problem = Problem(torch.randn(len(lengths), 1 << 20), k, torch.tensor(lengths, dtype=torch.int32))
    tight = Problem(torch.randn(len(lengths), sum(lengths) // len(lengths) // 4 * 4), k)
    others = {"keysieve_tight": lambda: [tight.run], "sglang": problem.sglang}
    return Case(f"{name} k={k}", [problem.run], problem.check, others=others)


def length_cases() -> Iterator[Case]:
    yield _length_case("1x8192", [8192], 2048)
    yield _length_case("1x131072", [131072], 2048)
    yield _length_case("32x32768", [32768] * 32, 2048)
    yield _length_case("128x65536", [65536] * 128, 2048)
    yield _length_case("1024x8192", [8192] * 1024, 512)
    yield _length_case("4096x2048", [2048] * 4096, 512)
    yield _length_case("1x1048576 + 31x8192", [1 << 20] + [8192] * 31, 2048)
    yield _length_case("1x1048576 + 127x8192", [1 << 20] + [8192] * 127, 2048)


def _hint_with_hit_rate(scores: torch.Tensor, k: int, rate: float) -> torch.Tensor:
    """A random `rate` of the winners, and random others."""
    winners = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, ks.topk(scores, k).positions.long(), True)
    draws, hits = torch.rand_like(scores), round(rate * k)
    parts = [ks.topk(draws + 2 * wanted, count).positions for wanted, count in ((winners, hits), (~winners, k - hits))]
    return torch.cat(parts, 1).sort().values


def _hint_case(kind: str, problem: Problem, hint: torch.Tensor) -> Case:
    plan = plans.plan_topk
    radix = under(problem.run, plans, plan_topk=lambda *shape: plan(*shape)._replace(guess=False))
    others = {"keysieve_unhinted": lambda: [problem.run], "keysieve_radix": lambda: [radix]}
    return Case(
        f"{problem.name}: {kind}", [lambda: problem.run(hint=hint)], lambda: problem.check(hint=hint), None, others
    )


def hint_cases(trace: Path | None) -> Iterator[Case]:
    for rows, width, k in HINTED_SHAPES:
        problem = Problem(torch.randn(rows, width), k)
        for rate in (0.0, 0.5, 0.9):
            yield _hint_case(f"{rate:.0%} hits", problem, _hint_with_hit_rate(problem.scores, k, rate))
        in_runs = torch.randn(rows, width // 16).repeat_interleave(16, 1) + 0.05 * torch.randn(rows, width)
        yield _hint_case("runs of 16, 90% hits", Problem(in_runs, k), _hint_with_hit_rate(in_runs, k, 0.9))
        if trace is not None:
            steps = makers.from_trace(trace, rows + 1, width)
            yield _hint_case("trace", Problem(steps[1:], k), ks.topk(steps[:-1], k).positions)
