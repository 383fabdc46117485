"""Seeded random top-k cases, and a plan for each strategy to force on them."""

import math
import random

import torch

from keysieve.kernels.topk.plan import Outliers, TopkPlan
from tests.helpers import shuffled_table

PORTABLE_STRATEGIES = {
    "one warp": TopkPlan(32),
    "resident": TopkPlan(512),
    "streamed": TopkPlan(256, 4096, sample_vectors=4),
    "hinted": TopkPlan(512, 8192, sample_vectors=4, hinted=True),
    "marked": TopkPlan(128, 2048, sample_vectors=4, marked_floor=5000),
    "no guess": TopkPlan(128, 2048, guess=False),
}
STRATEGIES = {
    **PORTABLE_STRATEGIES,
    "cluster of 2": TopkPlan(512, 8192, cluster=2, pdl=True),
    "cluster of 16": TopkPlan(128, 2048, cluster=16, pdl=True),
    "cluster, no guess": TopkPlan(128, 2048, cluster=4, guess=False),
    "outliers": TopkPlan(128, 2048, outliers=Outliers(TopkPlan(128, 2048, cluster=4), 2, 5000, 8)),
}


def sprinkled(shape, *values):
    scores = torch.randn(shape)
    for value in values:
        scores[torch.rand(shape) < random.choice([0.001, 0.05, 0.6, 0.99])] = value
    return scores


def in_runs(shape):
    run = random.choice([4, 16, 300])
    return torch.randn(shape[0], shape[1] // run + 1).repeat_interleave(run, 1)[:, : shape[1]]


DISTRIBUTIONS = [
    torch.randn,
    torch.rand,
    torch.zeros,
    in_runs,
    lambda shape: torch.randn(shape).cumsum(1),
    lambda shape: torch.randn(shape).sort(descending=random.random() < 0.5).values,
    lambda shape: torch.randn(shape).relu(),
    lambda shape: (torch.randn(shape) * 20).exp() * random.choice([-1, 1]),
    lambda shape: torch.randn(shape) * 10.0 ** random.randint(-44, 38),
    lambda shape: 1e6 + torch.randn(shape),
    lambda shape: torch.randint(random.choice([2, 20, 200]), shape).float(),
    lambda shape: torch.randint(-(2**31), 2**31, shape).int().view(torch.float32),
    lambda shape: sprinkled(shape, math.nan, -math.inf),
    lambda shape: sprinkled(shape, math.inf, 0.0, -0.0, 3e38),
]


def random_case(seed, max_width, max_k, max_rows, dtypes=(torch.float32,)):
    """Scores, k and the other arguments of `topk`."""
    random.seed(seed)
    torch.manual_seed(seed)
    rows = random.randint(1, max_rows)
    width = max(1, int(max_width * random.random() ** random.choice([0.3, 2])))
    k = random.choice([random.randint(1, max_k), random.randint(1, 40), max_k, random.randint(1, max(max_k // 4, 1))])
    offset, pad = random.choice([0, 0, 1, 2]), random.choice([-width % 4, 0])
    scores = random.choice(DISTRIBUTIONS)((rows, offset + width + pad)).to(random.choice(dtypes))
    scores = scores[:, offset : offset + width]
    page_size = random.choice([1, 7, 64])
    arguments = {"page_table": shuffled_table(rows, -(-width // page_size)), "page_size": page_size}
    if random.random() < 0.6:
        arguments["lengths"] = (width * 1.1 * torch.rand(rows) ** random.choice([0.5, 4])).int()
    if random.random() < 0.2:
        arguments["starts"] = torch.randint(width // 3 + 1, (rows,))
    if random.random() < 0.6:
        hint = torch.randint(-2, width + 2, (rows, k))
        if random.random() < 0.6 and k <= width:
            hint = (scores.float() + random.choice([0, 0.5]) * torch.randn(rows, width)).topk(k).indices.sort().values
        arguments |= {"hint": hint.int(), "hint_shift": random.choice([0, 0, 1, torch.randint(-3, 3, (rows,))])}
    return scores, k, arguments
