"""Packed latents that are dequantised once for all of a prompt's rows."""

import math

import pytest
import torch

import keysieve as ks
from keysieve.compat import flash_mla
from keysieve.kernels.common.splits import PARTIALS_BYTES
from keysieve.kernels.sm90.attention_fwd import plan as tilings
from keysieve.kernels.sm90.attention_fwd.dequant import plan
from keysieve.kernels.sm90.attention_fwd.query_groups import launch as groups
from keysieve.runtime.observe import observing
from tests.helpers import captured, filled, replan, same_bits
from tests.ops.attention.checks import TOLERANCE, assert_each_head_is_close
from tests.ops.attention.test_query_groups import from_pools, with_statuses
from tests.ops.attention.test_sparse import attend, checked, problem


@pytest.fixture
def few_rows(two_sms, monkeypatch):
    replan(monkeypatch, tilings, _FEW_UNITS=0)
    replan(monkeypatch, plan, LEAST_ROWS=1, READS=2)


def with_flag(call):
    """Its result, and whether the keys were dequantised."""
    frames = []
    with observing(lambda _, frame: frames.append(frame) or True):
        result = call()
    scratch = torch.empty(0, dtype=torch.uint8).set_(frames[-1].scratch)
    return result, bool(scratch[frames[-1].scratch3 - scratch.data_ptr()])


@pytest.mark.parametrize(("kind", "heads"), [("656", 64), ("e4m3", 20)])
def test_keys_are_dequantised_if_they_fit_and_else_read_in_place(few_rows, kind, heads):
    q, cache, anywhere = problem(kind, 3, heads, 100, pages=40)
    near = torch.where(anywhere % 2 == 0, 64, 39 * 64) + anywhere % 61
    near[0, 5], near[1, 70:], near[2, 3] = 40 * 64, -1, -9
    sinks = 4 + torch.randn(heads)
    assert with_flag(lambda: checked(q, cache, near, sinks=sinks))[1]
    assert not with_flag(lambda: checked(q, cache, anywhere, sinks=sinks))[1]
    assert not attend(q, cache, torch.full_like(near, -1)).out.any()


def test_two_caches_share_the_copy_and_what_is_not_listed_cannot_reach_the_result(few_rows):
    q, cache, slots = problem("584", 3, 64, 70, pages=1)
    window, recent = filled(ks.LatentCache.empty(3, 64, 584)), torch.randint(64, 100, (3, 20))
    for one in (cache, window):
        one.write(torch.tensor([1, 101]), torch.full((2, 512), math.nan))
    _, dequantised = with_flag(lambda: checked(q, cache, slots.masked_fill(slots == 1, -1), extra=(window, recent)))
    assert dequantised


def test_query_groups_dequantise_their_unions(two_sms, two_blocks, monkeypatch):
    replan(monkeypatch, groups, GROUPED_READS=1)
    q, cache, _ = problem("656", 13, 16, 40, pages=8)
    slots = from_pools(13, 4, 40, 50, 512)
    slots[4:8] = torch.randperm(512)[:160].view(4, 40)
    _, grouped = with_statuses(lambda: checked(q, cache, slots, num_splits=1), 4)
    assert grouped == [True, False, True, False]
    replan(monkeypatch, groups, GROUPED_READS=13)
    assert with_statuses(lambda: checked(q, cache, slots, num_splits=1), 4)[1] == [False] * 4


@pytest.mark.parametrize("other_bytes", [0, 100 << 20])
def test_the_scratch_stays_within_its_bound(other_bytes):
    workspace = plan.plan_workspace(1 << 24, 64, 576, 1 << 30, other_bytes)
    assert 0.99 * PARTIALS_BYTES < other_bytes + 4 * workspace.words + 1152 * workspace.room <= PARTIALS_BYTES
    assert plan.plan_workspace(1 << 26, 64, 576, 1 << 30, other_bytes) is None


@pytest.mark.parametrize(
    ("kind", "heads"), [("656", 128), ("584", 64), ("528", 32), ("e4m3", 70), ("656", 8), ("584", 16)]
)
def test_a_graph_follows_the_lists_and_always_gives_the_same_bits(hopper, kind, heads):
    rows, k, everything = 2051, 1024, 8192 * 64
    q, cache, slots = problem(kind, rows, heads, k, pages=8192)
    assert "dequantise" in ks.explain(ks.sparse_attention, q, cache, slots, scale=1.0).kernels
    graph, got = captured(lambda: ks.sparse_attention(q, cache, slots, scale=cache.dim**-0.5))
    for among in (20_000, everything):
        slots.copy_(from_pools(rows, 8, k, 3 * k // 2, among) + (everything - among))
        slots[torch.arange(k) >= torch.arange(rows)[:, None] * 8] = -1
        graph.replay()
        assert all(map(same_bits, got, attend(q, cache, slots)))
        wanted = attend(q, cache, slots, batch_invariant=True, num_splits=1)
        assert_each_head_is_close(got, wanted, 2 * TOLERANCE)  # narrow blocks do not round the keys


def test_flash_mlas_lengths(hopper):
    q, cache, slots = problem("584", 600, 64, 512, pages=64)
    cache = filled(ks.LatentCache.empty(64, 64, 584))
    lengths, sinks = torch.randint(300, 600, (600,)).int(), torch.randn(64)
    lengths[5] = 0

    def forward(some):
        options = {"indices": slots[some, None], "topk_length": lengths[some], "attn_sink": sinks}
        plan = flash_mla.get_mla_metadata()[0]
        return flash_mla.flash_mla_with_kvcache(
            q[some, None], cache.buffer, None, None, 512, plan, is_fp8_kvcache=True, **options
        )

    together, dequantised = with_flag(lambda: forward(slice(None)))
    assert dequantised
    for got, wanted in zip(together, forward(slice(0, 200)), strict=True):
        torch.testing.assert_close(got[:200], wanted, rtol=0, atol=TOLERANCE)
