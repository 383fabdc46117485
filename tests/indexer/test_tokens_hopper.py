"""What only Hopper's token scorer has: its tilings, its division of the work, and the gated selection."""

import math
from pathlib import Path

import pytest
import torch

import keysieve as ks
from keysieve import reference
from keysieve.cli.trace import index_of
from keysieve.cli.trace_file import load_trace
from keysieve.indexer.tokens import gated
from tests.helpers import (
    FP8,
    REAL_LAYER,
    alone,
    assert_same_selection,
    batch_of,
    captured,
    ints,
    poisoned_selection,
    same_bits,
    write_anywhere,
)
from tests.indexer.test_tokens import checked_scores, layer


def problem(requests, heads=32, page_size=64, **options):
    batch, rows = batch_of(requests, page_size, **options)
    q, weights, cache, _ = layer(rows, *batch.page_table.shape, heads=heads, page_size=page_size)
    return q, weights, cache, batch


def topk_of_scores(q, weights, cache, batch, k):
    requests, seen = torch.tensor(reference.rows_of(batch, len(q), cache.page_size)).T
    paging = {"page_table": batch.page_table, "page_size": cache.page_size, "requests": requests}
    return reference.topk(ks.index_scores(q, weights, cache, batch), k, lengths=seen, **paging)._replace(scores=None)


def check_selection(q, weights, cache, batch, k, **options):
    out = poisoned_selection(len(q), k)._replace(scores=None)
    ks.select_tokens(q, weights, cache, batch, k, out=out, **options)
    assert_same_selection(out, topk_of_scores(q, weights, cache, batch, k))


@pytest.fixture
def redone(monkeypatch):
    """Gates any shape. Returns a list that gets an entry for each row that is gated: whether its gate failed."""
    failures, launch = [], gated.launch_hopper

    def watch(*arguments, wanted=None, **keywords):
        if wanted is not None and not (wanted.is_cuda and torch.cuda.is_current_stream_capturing()):
            failures.extend((wanted > 0).tolist())
        launch(*arguments, wanted=wanted, **keywords)

    for name in ("MIN_ROWS_PER_REQUEST", "MIN_KEYS", "MIN_SCORES"):
        monkeypatch.setattr(gated, name, 0)
    monkeypatch.setattr(gated, "launch_hopper", watch)
    gated.plan_gated.cache_clear()
    yield failures
    gated.plan_gated.cache_clear()


def set_keys(cache, batch, keys):
    slots = reference.slots_of(batch.page_table[0], cache.page_size, torch.arange(len(keys)))
    write_anywhere(cache, slots, keys)


@pytest.mark.parametrize("heads", [32, 64])
def test_every_draft_width_gives_a_row_the_bits_that_it_gets_alone(tuned, heads):
    q, weights, cache, batch = problem([(150, 19)], heads)
    together = checked_scores(q, weights, cache, batch)
    for width in (1, 2, 3, 4, 5, 8):
        got = ks.index_scores(q[-width:], weights[-width:], cache, ks.Batch(batch.page_table, batch.lengths))
        assert same_bits(got, together[-width:])


@pytest.mark.parametrize(("page_size", "max_queries"), [(64, 1), (64, 99), (20, 99)])
def test_unequal_requests_are_each_scored_once(tuned, page_size, max_queries):
    requests = [(1500, 1), (0, 2), (70, 18), (9, 0), (1, 1), (640, 2)]
    checked_scores(*problem(requests, page_size=page_size, max_queries=max_queries))


def test_nan_in_a_key_or_a_query_makes_nan_scores(tuned):
    q, weights, cache, batch = problem([(100, 2)])
    cache.buffer[batch.page_table[0, 0]].view(-1)[5 * 128 + 77] = 0x7F
    q.view(torch.uint8)[1, 21, 3] = 0xFF
    got = ks.index_scores(q, weights, cache, batch).isnan()
    assert got.nonzero().tolist() == [[0, 5]] + [[1, position] for position in range(100)]


def test_views_and_16_bit_weights_give_the_same_bits(tuned):
    q, weights, cache, batch = problem([(100, 2)])
    wanted = checked_scores(q, weights.bfloat16().float(), cache, batch)
    shifted = torch.zeros(2, 32, 129).to(FP8)[..., 1:].copy_(q)
    got = ks.index_scores(shifted, weights.bfloat16().T.contiguous().T, cache, batch, out=torch.zeros(128, 2).T)
    assert same_bits(got, wanted)


def test_a_gate_from_the_sample_holds_on_random_scores(tuned, redone):
    check_selection(*problem([(5000, 2), (100, 1), (0, 1), (700, 3)], max_queries=99), 128)
    assert redone == [False] * 7


def hostile(kind, q, weights, cache, batch):
    length = int(batch.lengths[0])
    if kind in ("equal keys", "rising", "falling"):
        size = {"equal keys": 0, "rising": 1, "falling": -1}[kind] * torch.linspace(-1, 1, length) + 1.5
        set_keys(cache, batch, size[:, None] * torch.randn(128))
        weights.abs_()
    elif kind == "nan keys":
        set_keys(cache, batch, torch.full((length - 50, 128), math.nan))
    elif kind == "bad pages":
        batch.page_table[0, 1:] = -1
    else:
        weights.copy_(-weights.abs() * (kind == "negative weights"))


HOSTILE = ["equal keys", "rising", "falling", "nan keys", "bad pages", "negative weights", "zero weights"]


@pytest.mark.parametrize("kind", HOSTILE)
def test_gating_is_exact_on_hostile_scores(tuned, redone, kind):
    inputs = problem([(4300, 1)])
    hostile(kind, *inputs)
    check_selection(*inputs, 128)
    assert redone == [kind not in ("rising", "falling", "negative weights")]


def test_rows_whose_sample_misleads_are_redone_in_small_scratch(tuned, redone):
    q, weights, cache, batch = problem([(4300, 3), (200, 1)])
    weights[1] = 0
    keys, strata = torch.randn(4300, 128), torch.arange(4300 // 64)
    mixed = (strata + 1) * 0x9E3779B1 % 2**32
    sampled = 64 * strata + ((mixed ^ mixed >> 15) * (0x85EBCA6B - 2**32) % 2**32 >> 26)
    keys[sampled] *= 1000  # only the sampled keys score high, so too few pass; or low, so too many do
    set_keys(cache, batch, keys)
    weights[0].abs_(), weights[2].abs_().neg_()
    check_selection(q, weights, cache, batch, 128, scratch_bytes=80_000)
    assert redone == [True, True, True, False]


def test_query_starts_out_of_order_stay_in_bounds(tuned, redone):
    q, weights, cache, batch = problem([(300, 2), (300, 2), (300, 2)])
    batch.query_starts.copy_(ints(0, 6, -3, 99))
    slots = ks.select_tokens(q, weights, cache, batch, 64).slots
    assert ((slots >= -1) & (slots < len(cache.buffer) * 64)).all()


@pytest.mark.parametrize("kind", ["random", *HOSTILE])
@pytest.mark.parametrize(("heads", "k"), [(64, 2048), (32, 512), (64, 4096)])
def test_a_long_mixed_batch_selects_the_topk_of_its_scores(hopper, redone, kind, heads, k):
    inputs = problem([(100_000, 700), (70_000, 1), (3000, 300), (40_001, 3)], heads)
    if kind != "random":
        hostile(kind, *inputs)
    hint = torch.randint(-5, 200_000, (4, k))
    check_selection(*inputs, k, hint=hint)
    assert len(redone) == 1004
    assert kind != "random" or sum(redone) < 10
    ungated = ks.select_tokens(*inputs, k, hint=hint, return_scores=True)
    assert_same_selection(ungated._replace(scores=None), topk_of_scores(*inputs, k))


@pytest.mark.parametrize("heads", [32, 64])
def test_a_row_selects_the_same_in_decode_and_however_the_prompt_is_chunked(hopper, redone, heads):
    q, weights, cache, batch = problem([(70_000, 1500), (9000, 1)], heads)
    whole = ks.select_tokens(q, weights, cache, batch, 2048).slots
    scores = ks.select_tokens(q, weights, cache, batch, 2048, return_scores=True).scores
    for first, end in ((0, 1), (1, 3), (3, 10), (10, 315), (315, 1500)):
        chunk = ks.select_tokens(
            q[first:end], weights[first:end], cache, alone(batch, 1501, end - 1, 64), 2048, return_scores=True
        )
        assert same_bits(chunk.slots, whole[first:end])
        assert same_bits(chunk.scores, scores[first:end])
    assert len(redone) == 1501


def test_a_gated_graph_replays_at_any_length_and_redoes_what_it_must(hopper, redone):
    q, weights, cache, batch = problem([(1, 100)], capacity=1 << 16)
    graph, got = captured(lambda: ks.select_tokens(q, weights, cache, batch, 512))
    for length in (1 << 16, 0, 550, 30_000):
        batch.lengths.fill_(length)
        weights[length % 100] = 0
        graph.replay()
        assert_same_selection(got, topk_of_scores(q, weights, cache, batch, 512))
    assert redone


@pytest.mark.skipif(not REAL_LAYER, reason="set KEYSIEVE_TEST_TRACE to the SmolLM2 layer's file")
@pytest.mark.parametrize("k", [512, 2048])
def test_the_real_layer_selects_the_topk_of_its_scores(hopper, redone, k):
    inputs = index_of(load_trace(Path(REAL_LAYER), torch.device("cuda")))
    check_selection(*inputs, k)
    assert len(redone) == 256
    ungated = ks.select_tokens(*inputs, k, return_scores=True)
    assert_same_selection(ungated._replace(scores=None), topk_of_scores(*inputs, k))
