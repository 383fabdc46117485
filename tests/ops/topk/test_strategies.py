"""Each strategy of the kernel against the reference, on seeded random cases."""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import keysieve as ks
from keysieve.kernels.topk import plan as plans
from tests.conftest import TUNED
from tests.helpers import checked_topk, ints, replan
from tests.ops.topk.cases import PORTABLE_STRATEGIES, STRATEGIES, random_case

# These tests force their plan, so the portable setting would only repeat them.
forced_plans = pytest.mark.parametrize("kernels", TUNED, indirect=True)


def force(monkeypatch, kernels, name):
    if name not in PORTABLE_STRATEGIES and kernels == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("clusters need Hopper")
    replan(monkeypatch, plans, plan_topk=lambda *_: STRATEGIES[name])
    return STRATEGIES[name]


@forced_plans
@pytest.mark.parametrize("name", STRATEGIES)
def test_random_cases_on_each_strategy(kernels, monkeypatch, name):
    plan = force(monkeypatch, kernels, name)
    width = plan.tile if not plan.survivors else 60_000
    cases = int(os.environ.get("KEYSIEVE_TEST_CASES", 300 if kernels.startswith("cuda") else 30))
    for seed in range(cases):
        scores, k, arguments = random_case(
            seed, width, plan.survivors // 2 or min(width, 4096), 6 if plan.outliers else 2
        )
        checked_topk(scores, k, **arguments)


@pytest.mark.parametrize("first_seed", range(0, 10_000, 1000))
@pytest.mark.large
def test_ten_thousand_random_cases(gpu, first_seed):
    dtypes = (torch.float32, torch.float32, torch.bfloat16, torch.float16)
    for seed in range(first_seed, first_seed + 1000):
        width, rows = [(2048, 6), (8192, 4), (40_000, 4), (300_000, 3), (20_000, 2)][seed % 5]
        scores, k, arguments = random_case(seed, width, 4096, 300 if seed % 100 == 2 else rows, dtypes)
        checked_topk(scores, k, **arguments)


@forced_plans
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("crowd", [0, 400, 20_000])
def test_a_clusters_long_segments_go_through_a_bitmap(kernels, monkeypatch, dtype, crowd):
    """With whole spans, one tile more, and an odd end. A crowd of winners fills its words, or the list."""
    plan = force(monkeypatch, kernels, "cluster of 2")
    lengths = plan.cluster * plan.tile * ints(16, 9, 19) - ints(0, 0, 777)
    scores = torch.randn(3, int(lengths.max()) + 1)[:, 1 if crowd else 0 :]
    scores[:, 5000 : 5000 + crowd] += 9
    checked_topk(scores.to(dtype), 512, lengths=lengths)


@forced_plans
def test_persistent_clusters_take_several_outliers_each(kernels, monkeypatch):
    force(monkeypatch, kernels, "outliers")
    lengths = torch.randint(600, (70,))
    lengths[[0, 5, 31, 32, 69]] = ints(90_000, 70_001, 80_000, 89_999, 75_000).long()
    checked_topk(torch.randn(70, 90_000), 512, lengths=lengths)


@forced_plans
@pytest.mark.parametrize("name", ["streamed", "hinted", "marked", "cluster of 2", "cluster of 16"])
@pytest.mark.parametrize("boost", [-50.0, 50.0])
def test_a_row_that_defeats_the_sample(kernels, monkeypatch, name, boost):
    """Moves exactly the sampled scores, so that every guess lets too many entries through, or too few."""
    plan = force(monkeypatch, kernels, name)
    scores = torch.randn(1, 40_000)
    for strata in (plan.threads, 2 * plan.threads, 4 * plan.threads):
        stratum = torch.arange(strata)
        hashed = (stratum + 1) * 0x9E3779B1 % 2**32
        hashed = (hashed ^ hashed >> 15) * 0x85EBCA6B % 2**32
        sampled = stratum * 10_000 // strata + (hashed * (10_000 // strata) >> 32)
        scores.view(-1, 4)[sampled] += boost
    checked_topk(scores, 1000)


SPECIAL = st.sampled_from([0.0, -0.0, 1.0, float("inf"), float("-inf"), float("nan")])


@settings(max_examples=150)
@given(row=st.lists(st.one_of(SPECIAL, st.floats(width=32)), max_size=200), k=st.integers(1, 220))
def test_a_selection_is_the_head_of_a_stable_sort(device, row, k):
    """The oracle is Python's own sort, so this checks the reference too."""
    ranked = sorted(range(len(row)), key=lambda i: -row[i] if row[i] == row[i] else float("inf"))
    wanted = sorted(ranked[:k]) + [-1] * (k - len(row))
    assert ks.topk(torch.tensor([row], dtype=torch.float32), k).positions[0].tolist() == wanted
