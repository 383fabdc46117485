"""`select_tokens` with `first` and `local` keys, against `index_scores` and sorts."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from tests.helpers import assert_same_selection, captured, ints, poisoned_selection
from tests.ops.select_tokens.test_candidates import best_first, problem

# The last rows of these see from 0 keys to past k = 20, with all that lie between k - local and k.
AROUND_K = [(300, 2), (0, 1), (22, 9), (3, 2)]


def wanted(q, weights, cache, batch, k, first, local):
    scores, found = ks.index_scores(q, weights, cache, batch), poisoned_selection(len(q), k)
    for row, (request, seen) in enumerate(reference.rows_of(batch, len(q), cache.page_size)):
        order = sorted(best_first(scores[row, :seen].tolist()), key=lambda key: first <= key < seen - local)
        best = ints(*sorted(order[:k]))
        parts = best, reference.slots_of(batch.page_table[request], cache.page_size, best), scores[row, best]
        for line, part, padding in zip(found, parts, (-1, -1, -math.inf), strict=True):
            line[row, : len(best)], line[row, len(best) :] = part, padding
    return found


@pytest.mark.parametrize(("first", "local"), [(3, 5), (4, 0), (0, 20), (15, 5)])
def test_the_forced_keys_and_the_best_others_are_taken(device, first, local):
    _, weights, cache, batch = layer = problem(AROUND_K, "bf16")
    cache.write(batch.page_table[0, :1] * 64 + 1, torch.full((1, 128), math.nan))
    batch.page_table[0, 4] = -1  # which holds the newest keys
    weights[1] = math.inf  # no score beats the others
    weights[6] = 0
    out = poisoned_selection(len(weights), 20)
    ks.select_tokens(*layer, 20, first=first, local=local, out=out, scratch_bytes=12_000)
    assert_same_selection(out, wanted(*layer, 20, first, local))


def test_the_newest_keys_are_taken_where_every_score_is_infinite(device):
    q, weights, cache, batch = problem([(100, 1)], "bf16")
    cache.buffer.fill_(1)
    chosen = ks.select_tokens(q.fill_(1), weights.fill_(math.inf), cache, batch, 6, first=1, local=2)
    assert chosen.positions.tolist() == [[0, 1, 2, 3, 98, 99]]


@pytest.mark.parametrize("result", ks.Selection._fields)
def test_one_strided_result_and_a_hint(device, result):
    layer = problem([(90, 2), (19, 1)])
    whole, hint = wanted(*layer, 20, 2, 7), torch.arange(60, dtype=torch.int32).view(3, 20)
    buffer = torch.empty_like(getattr(whole, result)).repeat(1, 2)[:, ::2]
    out = ks.Selection(*(buffer if name == result else None for name in ks.Selection._fields))
    ks.select_tokens(*layer, 20, first=2, local=7, hint=hint, out=out)
    assert torch.equal(buffer, getattr(whole, result))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"first": 3, "local": 2}, ValueError, r"first \+ local is 5; the forced keys count within k"),
        ({"local": -1}, ValueError, "local is -1"),
        ({"first": 0.0}, TypeError, "first is a float"),
        ({"first": 1, "candidates": torch.zeros(1, 1).int()}, ks.Unsupported, "first or local is given with cand"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        ks.select_tokens(*problem([(20, 1)]), 4, **options)


@pytest.mark.parametrize("format", ["fp8_index", "bf16"])
@pytest.mark.parametrize("requests", [[(140_001, 2), (9000, 2)], [(2500, 700)]], ids=["decode", "prefill"])
def test_at_the_models_sizes_it_replays_in_a_graph(gpu, format, requests):
    layer = problem(requests, format, ragged=False)
    graph, got = captured(lambda: ks.select_tokens(*layer, 2048, first=4, local=300, return_scores=True))
    layer[3].lengths.sub_(123)
    graph.replay()
    assert_same_selection(got, wanted(*layer, 2048, 4, 300))
