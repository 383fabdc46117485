"""Logits that are huge, or infinite."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from tests.helpers import batch_of, ints, relative_error, write_anywhere
from tests.ops.attention.checks import TOLERANCE, poisoned_state
from tests.ops.attention.test_sparse import CACHES, problem


def with_one_key(value, length):
    """Zero keys whose values are 1, but for one key of KV head 0."""
    batch, _ = batch_of([(length, 1)], 128, ragged=False)
    cache = ks.KVCache.empty(length // 128, 128, 2, 64)
    cache.v.fill_(1)
    cache.k[batch.page_table[0, 1], 7, 0, 3] = value
    return cache, batch


@pytest.mark.parametrize("num_splits", [1, 3, 12, None])
@pytest.mark.parametrize("operation", ["paged", "block", "sparse"])
@pytest.mark.parametrize(("key", "query"), [(math.inf, 1.0), (1e30, 1e30)])
def test_a_part_that_overflows_spoils_its_heads_and_no_others(device, operation, num_splits, key, query):
    length = 768 if device.startswith("emulated") else 8192
    (cache, batch), q = with_one_key(key, length), torch.full((1, 4, 64), query).bfloat16()
    options = {"scale": 0.125, "num_splits": num_splits}
    if operation == "paged":
        out, lse = ks.paged_attention(q, cache, batch, **options)
    elif operation == "block":
        out, lse = ks.block_attention(q, cache, batch, torch.arange(length // 128).expand(1, 2, -1), **options)
    else:
        out, lse = ks.sparse_attention(q, cache, torch.arange(length)[None], **options)
    assert out[0, :2].isnan().all()
    assert lse[0, :2].isnan().all()
    assert (out[0, 2:] == 1).all()


@pytest.mark.parametrize(("kind", "heads"), [("656", 8), ("584", 16), ("656", 64), ("576", 8)])
def test_an_overflow_in_a_latent_spoils_only_its_row(device, kind, heads):
    q, cache, slots = problem(kind, 2, heads, 192)
    write_anywhere(cache, ints(0), torch.full((1, cache.dim), 1e30))
    slots.clamp_(min=1)
    slots[0, 70], q[0] = 0, 1e30
    out, lse = ks.sparse_attention(q, cache, slots, scale=1.0, num_splits=3)
    assert out[0].isnan().all()
    assert lse[0].isnan().all()
    assert out[1].isfinite().all()


def assert_one_key_wins(q, cache, slots, scale, num_splits):
    got = ks.sparse_attention(q, cache, slots, scale=scale, num_splits=num_splits, out=poisoned_state(q, cache))
    wanted = reference.sparse_attention(q, [(cache, slots)], scale)
    assert relative_error(got.out, wanted.out) < TOLERANCE
    assert relative_error(got.lse, wanted.lse) < TOLERANCE


def with_a_clear_winner(kind, heads, size=1.0):
    """Each query is near one of its keys, so that rounding cannot change which has the largest logit."""
    q, cache, _ = problem(kind, 1, heads, 1)
    slots = torch.randperm(256)[None, :200]
    if not isinstance(cache, ks.KVCache):
        write_anywhere(cache, torch.arange(256), size * torch.randn(256, cache.dim))
    keys = cache.read(slots[0, torch.randint(200, (heads,))])
    if isinstance(cache, ks.KVCache):
        keys = keys[0][torch.arange(heads), torch.arange(heads) // (heads // cache.kv_heads)]
    return (0.3 * q + keys / size).to(q.dtype), cache, slots


@pytest.mark.parametrize(("kind", "heads"), [*((kind, 8) for kind in CACHES), ("656", 16), ("656", 64)])
def test_huge_scales_pick_out_the_best_key(device, kind, heads):
    for scale, num_splits in ((1e3, 1), (1e5, 2), (1e6, 1), (1e20, None)):
        assert_one_key_wins(*with_a_clear_winner(kind, heads), scale, num_splits)


@pytest.mark.parametrize("kind", ["656", "584"])
@pytest.mark.parametrize(("size", "scale"), [(1e20, 1.0), (1e-9, 1e18)])
def test_huge_logits_with_values_beyond_the_range_of_fp16(device, kind, size, scale):
    assert_one_key_wins(*with_a_clear_winner(kind, 8, size), scale, 1)


@pytest.mark.parametrize("kind", ["656", "584"])
def test_ordinary_logits_after_a_tile_of_hugely_negative_ones(device, kind):
    q, cache, _ = problem(kind, 1, 8, 1)
    write_anywhere(cache, torch.arange(64), -1e9 * torch.rand(64, cache.dim))
    assert_one_key_wins(q.abs(), cache, torch.arange(256)[None], 0.04, 1)
