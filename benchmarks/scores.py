"""Score rows other than normal ones: fitted to real layers, taken from one, and hostile."""

import math
from collections.abc import Callable
from pathlib import Path

import torch

import keysieve as ks
from keysieve.testing.trace_file import index_of, load_trace

Maker = Callable[[int, int], torch.Tensor]


def _placed(draws: torch.Tensor, mean: float, deviation: float) -> torch.Tensor:
    return (draws - draws.mean()) * (deviation / draws.std()) + mean


def _beta(mean: float, deviation: float, extent: float, skew: float) -> Maker:
    """The fit gives no shape parameters, so they follow from the range, with the mean at `skew` of it."""
    total = skew * (1 - skew) * (extent / deviation) ** 2 - 1
    shape = (skew * total, (1 - skew) * total)
    return lambda *size: _placed(torch.distributions.Beta(*map(torch.tensor, shape)).sample(size), mean, deviation)


def _uniform(*size: int) -> torch.Tensor:
    return torch.rand(size).clamp(2**-24, 1 - 2**-24)


# NVIDIA's fits to the index scores of DeepSeek-V3.2 layers, by mean and standard deviation.
FITTED: dict[str, Maker] = {
    "beta A": _beta(-0.75, 1.90, 13.6, skew=0.5),
    "beta B": _beta(-4.51, 1.75, 11.2, skew=0.4),
    "logistic": lambda *size: _placed(_uniform(*size).logit(), -0.47, 1.46),
    "lognormal": lambda *size: _placed((0.25 * torch.randn(size)).exp(), -4.12, 2.55),
    "Weibull": lambda *size: _placed((-_uniform(*size).log()) ** (1 / 14), -3.04, 1.57),
}


def _ramp(rows: int, width: int) -> torch.Tensor:
    return torch.arange(width, dtype=torch.float32).repeat(rows, 1)


def _with(scores: torch.Tensor, where, value: float) -> torch.Tensor:
    scores[:, where] = value
    return scores


def hostile(k: int) -> dict[str, Maker]:
    """The inputs of tests/selection/test_hazards.py, at any shape."""
    return {
        "crowded bin": lambda *size: 1 + _ramp(*size) * 2**-23,
        "crowded bin, shuffled": lambda rows, width: (1 + _ramp(rows, width) * 2**-23)[:, torch.randperm(width)],
        "two values": lambda *size: _with(torch.ones(size), slice(500), 2.0),
        "all equal": lambda *size: torch.ones(size),
        "NaN": lambda rows, width: _with(torch.full((rows, width), math.nan), [width // 2, width - 96], 1.0),
        "ramp with +inf": lambda *size: _with(_ramp(*size), 5, math.inf),
        "normal × 1e20": lambda *size: torch.randn(size) * 1e20,
        "normal × 1e-20": lambda *size: torch.randn(size) * 1e-20,
        "ascending": _ramp,
        "descending": lambda *size: -_ramp(*size),
        "one stride": lambda rows, width: torch.randn(rows, width) + 100 * (torch.arange(width) % (width // k) == 1),
        "200 values": lambda *size: torch.randint(200, size).float(),
        "unaligned": lambda rows, width: torch.randn(rows * width + 1)[1:].view(rows, width),
    }


def from_trace(path: Path, rows: int, width: int) -> torch.Tensor:
    """The scores of a trace's queries, in turn, against the keys that all of them see.

    Wider rows repeat those scores with noise of a tenth of their spread, the same for every row.
    """
    trace = load_trace(path, torch.device("cuda"))
    q, weights, cache, batch = index_of(trace)
    seen = len(trace.index_k) - len(q) + 1
    scores = ks.index_scores(q, weights, cache, batch)[torch.arange(rows) % len(q), :seen]
    noise = torch.randn(width) * (torch.arange(width) >= seen)
    return scores[:, torch.arange(width) % seen] + 0.1 * scores.std(1, keepdim=True) * noise
