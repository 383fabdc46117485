"""`warm_up`."""

import random
import threading

import pytest
import torch

import keysieve as ks
from benchmarks.traffic import Traffic
from keysieve.runtime import compiler, driver
from keysieve.testing.presets import PRESETS
from tests.helpers import batch_of, kernels_of


@pytest.mark.parametrize("model", PRESETS)
def test_traffic_reaches_only_the_kernels_that_warming_up_compiles(kernels, model):
    traffic, rng = Traffic(model), random.Random(1)
    warmed = set().union(*(kernels_of(call, at_any_size=True) for call in traffic.first_steps()))
    reached = set().union(*(kernels_of(call) for _ in range(150) for call in traffic.random_step(rng)))
    assert reached <= warmed
    assert len(warmed) / 2 < len(reached) <= len(warmed) <= {"glm-5": 75, "glm-5.3-flash": 85}.get(model, 72)


@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize("ragged", [False, True])
def test_the_variants_of_paged_attention_are_closed(kernels, window, ragged):
    cache, rng = ks.KVCache.empty(1, 64, 2, 64), random.Random(2)

    def call(requests, each, capacity):
        batch, rows = batch_of([(each, each)] * requests, 64, capacity, ragged)
        q = torch.empty(rows, 8, 64, dtype=torch.bfloat16)
        return lambda: ks.paged_attention(q, cache, batch, scale=1.0, window=window)

    warmed = kernels_of(call(1, 1, 1), at_any_size=True)
    for _ in range(300):
        requests, each, capacity = (round(most ** rng.random()) for most in (600, 40, 1 << 15))
        assert kernels_of(call(requests, rng.choice([1, each]), capacity)) <= warmed


def test_warming_up_builds_each_variant_once_on_other_threads(kernels, monkeypatch):
    built, progress = [], []
    monkeypatch.setattr(compiler, "binary_of", lambda kernel, _: built.append((kernel, threading.get_ident())))
    monkeypatch.setattr(driver, "load", lambda *_: driver.Loaded(lambda *_: 0, None, 0, 0, 0, 0))
    with ks.warm_up(threads=2, progress=lambda *counts: progress.append(counts)):
        for rows in (1, 2):
            ks.topk(torch.zeros(rows, 9), 4)
    wanted = kernels_of(lambda: ks.topk(torch.zeros(1, 9), 4), at_any_size=True)
    assert sorted(map(id, wanted)) == sorted(id(kernel) for kernel, _ in built)
    assert threading.get_ident() not in {thread for _, thread in built}
    assert progress == [(done + 1, len(wanted)) for done in range(len(wanted))]


def test_calls_run_while_warming_up_and_later_ones_compile_nothing(gpu):
    with ks.warm_up():
        assert ks.topk(torch.arange(9.0).half()[None], 2).positions.tolist() == [[7, 8]]
    compiled = len(compiler.binaries)
    for rows, width in ((1, 1 << 20), (40, 300_000), (3000, 9000), (3000, 100)):
        ks.topk(torch.zeros(rows, width, dtype=torch.half), 2)
    assert len(compiler.binaries) == compiled


def test_warming_up_on_a_cpu_only_runs_the_calls():
    with ks.warm_up(progress=lambda *_: pytest.fail("something was compiled")):
        assert ks.topk(torch.arange(3.0)[None], 1).positions.item() == 2
    with pytest.raises(ValueError, match="threads is 0"), ks.warm_up(threads=0):
        pass
