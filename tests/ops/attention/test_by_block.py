"""A prompt's block attention, organised by block."""

import math

import pytest
import torch

import keysieve as ks
from keysieve.kernels.sm90.attention_fwd.by_block import plan
from tests.helpers import FP8, captured, filled, replan, same_bits
from tests.ops.attention.checks import assert_each_head_is_close
from tests.ops.attention.test_paged import BF16, attend, checked, problem, some_blocks


@pytest.fixture
def few_rows(two_sms, monkeypatch):
    replan(monkeypatch, plan, LEAST_ROWS=1, LEAST_ROWS_PER_REQUEST=0)


def stages(q, cache, batch, blocks, **options):
    return list(ks.explain(ks.block_attention, q, cache, batch, blocks, scale=1.0, **options).kernels)


@pytest.mark.parametrize(("kind", "heads", "block_size"), [("bf16", 16, 128), ("vLLM", 6, 64)])
def test_padding_repeats_unseen_blocks_and_missing_pages_in_passes(few_rows, monkeypatch, kind, heads, block_size):
    q, cache, batch = problem(kind, [(300, 14), (0, 1), (140, 15), (9, 0), (3, 3)], heads)
    q = torch.cat([q, q[:1]])  # a row that no request owns
    blocks, batch.page_table[0, 1] = some_blocks(q, cache, 3, 5).long(), len(cache.k)
    blocks[2], blocks[3, :, 1], blocks[4, :, 0] = 0, -1, 2**32
    replan(monkeypatch, plan, PARTIALS_BYTES=20 * 3 * heads * (cache.dim * 4 + 36) // (1 + (q.dtype == BF16)) + 8000)
    found = ks.explain(ks.block_attention, q, cache, batch, blocks, scale=1.0, block_size=block_size)
    assert (list(found.kernels), found.launches) == (["sort", "attend", "reduce"], 2 * 6)
    checked(q, cache, batch, blocks, block_size=block_size, sinks=3 + torch.randn(heads))


@pytest.mark.parametrize("poison", [math.nan, -math.inf])
def test_what_only_later_rows_see_stays_with_them(few_rows, poison):
    q, cache, batch = problem("bf16", [(140, 10)], 8)
    blocks = torch.tensor([0, 1]).expand(10, 1, 2)
    wanted, page = checked(q, cache, batch, blocks), batch.page_table[0, 1]
    cache.v[page, 7, 0, 5], cache.k[page, 8], cache.v[page, 12:] = poison, poison, math.nan
    got = attend(q, cache, batch, blocks)
    assert all(same_bits(a[:5], b[:5]) for a, b in zip(got, wanted, strict=True))
    assert not got.out[5:, :, 5].isfinite().any()


@pytest.mark.parametrize("size", [1.0, 1e30, 1e-30, "by dim", "by block"])
def test_sums_in_16_bits_add_under_a_tenth_to_each_dims_error_at_any_size(few_rows, size):
    q, cache, batch = problem("bf16", [(512, 12)], 16)
    sizes = {
        "by dim": torch.logspace(-3, 3, cache.dim),
        "by block": torch.logspace(-9, 9, len(cache.v)).view(-1, 1, 1, 1),
    }
    cache.v.mul_(sizes.get(size, size))
    blocks = torch.arange(4).expand(12, 1, 4)
    in_32_bits = attend(q, cache, batch, blocks, torch.float32).out.double()
    in_16_bits = attend(q, cache, batch, blocks).out.double()
    added, usual = ((one - in_32_bits).norm(dim=(0, 1)) for one in (in_16_bits, in_32_bits.bfloat16()))
    assert not torch.equal(added, usual)
    assert (added <= 1.1 * usual).all()


@pytest.mark.parametrize(("dtype", "dim", "block_size"), [(BF16, 128, 128), (torch.float16, 64, 64)])
def test_an_fp8_cache_is_upcast_and_scaled(few_rows, dtype, dim, block_size):
    _, _, batch = problem("bf16", [(300, 14), (140, 15)])
    memory = torch.zeros(batch.page_table.numel(), 2, 128, 2 * dim).to(FP8)
    cache = filled(ks.KVCache(*memory.transpose(1, 2).chunk(2, -1), k_scale=0.02, v_scale=0.05))
    q, sinks = torch.randn(29, 16, dim).to(dtype), torch.randn(16)
    blocks = some_blocks(q, cache, 3, 5)
    assert "sort" in stages(q, cache, batch, blocks, block_size=block_size)
    wanted = checked(q, cache, batch, blocks, block_size=block_size, sinks=sinks)
    cache.v.view(torch.uint8)[batch.page_table[0, 2], 43:] = 0x7F  # NaN, from the last row's own key on
    got = attend(q, cache, batch, blocks, block_size=block_size, sinks=sinks)
    assert same_bits(got.out[:13], wanted.out[:13])


def test_an_infinite_value_leaves_the_other_dims_alone(few_rows):
    q, cache, batch = problem("bf16", [(256, 4)], 16)
    blocks = torch.arange(2).expand(4, 1, 2)
    wanted = attend(q, cache, batch, blocks).out
    cache.v[batch.page_table[0, 0], 7, 0, 5] = math.inf
    got = attend(q, cache, batch, blocks).out
    assert (got[..., 5] == math.inf).all()
    assert same_bits(got[..., 6:], wanted[..., 6:])


@pytest.mark.parametrize("rows", [8192, 16384, 131072])
def test_a_step_of_any_length_goes_by_block(tuned, rows):
    cache = ks.KVCache(*torch.empty(2, 1, 128, 4, 128, dtype=BF16).expand(-1, 8192, -1, -1, -1))
    q, blocks = torch.empty(1, 64, 128, dtype=BF16).expand(rows, -1, -1), torch.zeros(rows, 4, 16, dtype=torch.int32)
    assert "sort" in stages(q, cache, ks.Batch(torch.arange(1024)[None], torch.tensor([rows])), blocks)


def test_decode_rows_pools_and_invariant_rows_go_one_by_one(tuned):
    q, cache, batch = problem("bf16", [(700, 600)], 8)
    blocks = some_blocks(q, cache, 2, 5)
    assert "sort" in stages(q, cache, batch, blocks)
    for options in ({"batch_invariant": True}, {"num_splits": 1}, {"block_size": 4}, {"tail": "own"}):
        assert "sort" not in stages(q, cache, batch, blocks, **options)
    decode = ks.Batch(batch.page_table.expand(600, -1), batch.lengths.expand(600))
    assert "sort" not in stages(q, cache, decode, blocks)


@pytest.mark.parametrize(("kind", "heads"), [("bf16", 16), ("bf16", 5), ("vLLM", 16)])
def test_a_graph_follows_the_picks_and_always_gives_the_same_bits(hopper, kind, heads):
    q, cache, batch = problem(kind, [(20_000, 3000), (1500, 1500), (9000, 1)], heads)
    blocks, sinks = some_blocks(q, cache, 16, 160), torch.randn(heads)
    assert "sort" in stages(q, cache, batch, blocks)
    graph, got = captured(lambda: ks.block_attention(q, cache, batch, blocks, scale=cache.dim**-0.5, sinks=sinks))
    for among in (16, 160):
        blocks.copy_(some_blocks(q, cache, 16, among))
        graph.replay()
        assert all(map(same_bits, got, attend(q, cache, batch, blocks, sinks=sinks)))
        assert_each_head_is_close(got, attend(q, cache, batch, blocks, sinks=sinks, num_splits=1))
