"""What only Hopper's attention kernel has: its tilings, and the two ways of reducing splits."""

import math

import pytest
import torch

import keysieve as ks
from keysieve.kernels.sm90.attention_fwd import plan as plans
from keysieve.kernels.sm90.attention_fwd.plan import plan_hopper
from tests.helpers import filled, relative_error, replan, same_bits, write_anywhere
from tests.ops.attention.checks import TOLERANCE
from tests.ops.attention.test_sparse import attend, checked, constant_cache, problem


def force(monkeypatch, splits, cluster):
    def plan(*arguments):
        return plan_hopper(*arguments[:5], 2048, splits, True)._replace(splits=splits, cluster=cluster)

    replan(monkeypatch, plans, plan_hopper=plan)


@pytest.mark.parametrize(
    ("kind", "heads"), [("656", 32), ("656", 70), ("584", 64), ("528", 64), ("e4m3", 64), ("576", 64), ("kv bf16", 80)]
)
def test_many_heads_over_more_tiles_than_the_pipeline_holds(tuned, monkeypatch, kind, heads):
    q, cache, slots = problem(kind, 1, heads, 520 if kind == "kv bf16" else 200)
    slots[0, 5:130:7] = -1
    force(monkeypatch, 1, 1)
    checked(q, cache, slots, sinks=4 + torch.randn(heads))


@pytest.mark.parametrize(("heads", "splits", "cluster"), [(8, 3, 3), (8, 11, 11), (8, 4, 2), (64, 2, 2)])
def test_both_reductions_agree_and_count_the_sink_once(tuned, monkeypatch, heads, splits, cluster):
    (q, cache, slots), sinks = problem("584", 1, heads, 64 * splits - 70), 4 + torch.randn(heads)
    force(monkeypatch, splits, 1)
    apart = checked(q, cache, slots, sinks=sinks, dtype=torch.float32)
    force(monkeypatch, splits, cluster)
    inside = checked(q, cache, slots, sinks=sinks, dtype=torch.float32)
    assert relative_error(inside.out, apart.out) < 1e-6
    assert same_bits(attend(q, cache, slots, sinks=sinks, dtype=torch.float32).out, inside.out)
    out, lse = attend(q * 0, constant_cache("584", 1.0), slots[:, :4] * 0, torch.float32, sinks=sinks * 0)
    torch.testing.assert_close(out, torch.full_like(out, 0.8), rtol=1e-6, atol=0)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(5)), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("kind", "heads", "dtype"), [("576", 70, torch.bfloat16), ("576", 33, torch.float32), ("512", 64, torch.float16)]
)
def test_persistent_blocks_take_rows_of_any_length_in_turn(tuned, monkeypatch, kind, heads, dtype):
    q, cache, slots = problem(kind, 5, heads, 300)
    slots[1], slots[2, 1:], slots[3, 64:], slots[4, :200] = -1, -1, -1, -1
    options = {"sinks": 4 + torch.randn(heads), "num_splits": 1, "dtype": dtype}
    if kind == "512":
        options["extra"] = filled(ks.LatentCache.empty(2, 64, 512)), slots[:, :20] // 2
    replan(monkeypatch, plans, rows_at_once=lambda *_: 2)
    assert "persistent" in str(
        ks.explain(ks.sparse_attention, q, cache, slots, scale=1.0, num_splits=1, batch_invariant=True)
    )
    checked(q, cache, slots, batch_invariant=True, **options)


@pytest.mark.parametrize(("kind", "heads"), [("576", 128), ("512", 64)])
def test_many_rows_of_many_heads_get_the_bits_that_each_would_alone(hopper, kind, heads):
    """There are more rows than the resident blocks can list."""
    q, cache, slots = problem(kind, 9000, heads, 400, pages=64)
    slots[torch.arange(400) >= torch.randint(-50, 450, (9000, 1))] = -1
    together = attend(q, cache, slots)
    for some in (slice(0, 3), slice(4500, 4503), slice(8997, 9000)):
        alone = checked(q[some], cache, slots[some], num_splits=1, batch_invariant=True)
        assert all(same_bits(part[some], wanted) for part, wanted in zip(together, alone, strict=True))
    halves = attend(q, cache, slots, num_splits=2).out.float()
    assert ((together.out - halves).norm(dim=2) <= 2 * TOLERANCE * halves.norm(dim=2)).all()


def test_trailing_padding_changes_no_bit(tuned):
    q, cache, slots = problem("656", 1, 8, 100)
    padded = torch.cat([slots, torch.full((1, 3900), -1)], 1)
    assert same_bits(attend(q, cache, padded, num_splits=2).out, checked(q, cache, slots, num_splits=2).out)


@pytest.mark.parametrize("kind", ["656", "584"])
@pytest.mark.parametrize("size", [1e-4, 1e20])
def test_values_beyond_the_range_of_fp16(tuned, kind, size):
    q, cache, slots = problem(kind, 1, 8, 64, pages=1)
    write_anywhere(cache, torch.arange(64), size * torch.randn(64, cache.dim))
    checked(q / size, cache, slots)


def test_views_of_the_queries_and_the_output(tuned):
    q, cache, slots = problem("656", 2, 8, 64)
    out = ks.AttentionState(torch.zeros(512, 8, 2).half().permute(2, 1, 0), torch.zeros(8, 2).T)
    ks.sparse_attention(torch.cat([q[..., :1], q], -1)[..., 1:], cache, slots, scale=576**-0.5, out=out)
    wanted = checked(q, cache, slots, dtype=torch.float16)
    assert same_bits(out.out, wanted.out)
    assert same_bits(out.lse, wanted.lse)


def test_a_cache_that_is_not_aligned_takes_the_portable_kernel(tuned):
    q, _, slots = problem("656", 1, 8, 64)
    cache = filled(ks.LatentCache(torch.zeros(4, 64 * 656 + 4, dtype=torch.uint8)[:, 4:].view(4, 64, 1, 656)))
    assert "16 bytes" in ks.explain(ks.sparse_attention, q, cache, slots, scale=1.0).declined["sm90"]
    checked(q, cache, slots)


def test_the_engines_caches_take_this_kernel(tuned):
    latents = [ks.LatentCache.empty(4, size, width) for size in (1, 2, 64) for width in (656, 584, 576, 512)]
    vllm = ks.KVCache(*torch.zeros(4, 2, 128, 256).bfloat16().transpose(1, 2).chunk(2, -1))
    for cache in (*latents, vllm, ks.KVCache.empty(4, 1, 8, 64)):
        q, slots = torch.zeros(1, 8, cache.dim).bfloat16(), torch.zeros(1, 64).int()
        assert ks.explain(ks.sparse_attention, q, cache, slots, scale=1.0).backend == "sm90"
