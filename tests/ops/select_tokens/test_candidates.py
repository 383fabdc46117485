"""`select_tokens` in two levels, against `index_scores` and sorts."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from tests.helpers import POISON, assert_same_selection, batch_of, captured, filled, ints, poisoned_selection

MIXED = [(300, 2), (0, 1), (37, 3), (9, 0), (3, 1)]


def problem(requests, format="fp8_index", page_size=64, **options):
    batch, rows = batch_of(requests, page_size, **options)
    cache = filled(ks.IndexCache.empty(batch.page_table.numel(), page_size, format=format))
    return torch.randn(rows, 32, 128).bfloat16(), torch.randn(rows, 32), cache, batch


def best_first(values):
    return sorted(range(len(values)), key=lambda at: math.inf if math.isnan(values[at]) else -values[at])


def wanted_among(q, weights, cache, batch, k, candidates, block_size):
    scores, wanted = ks.index_scores(q, weights, cache, batch), poisoned_selection(len(q), k)
    for row, (request, seen) in enumerate(reference.rows_of(batch, len(q), cache.page_size)):
        listed = set(candidates[row].tolist())
        keys = [key for key in range(seen) if key // block_size in listed]
        best = ints(*sorted(keys[at] for at in best_first(scores[row, keys].tolist())[:k]))
        parts = best, reference.slots_of(batch.page_table[request], cache.page_size, best), scores[row, best]
        for line, part, padding in zip(wanted, parts, (-1, -1, -math.inf), strict=True):
            line[row, : len(best)], line[row, len(best) :] = part, padding
    return wanted


@pytest.mark.parametrize(("count", "block_size"), [(5, 8), (1, 3)])
def test_the_newest_block_and_the_best_others_are_nominated(device, count, block_size):
    q, weights, cache, batch = layer = problem(MIXED)
    cache.write(batch.page_table[0, :1] * 64 + 2, torch.full((1, 128), math.nan))
    weights[3] = 0  # all its blocks tie
    blocks, scores = torch.full((len(q), count), POISON, dtype=torch.int32), ks.index_scores(*layer)
    chosen = ks.select_tokens(*layer, 40, candidates_out=blocks, block_size=block_size, scratch_bytes=27_000)
    assert_same_selection(chosen, ks.select_tokens(*layer, 40))
    for row, (_, seen) in enumerate(reference.rows_of(batch, len(q), 64)):
        maxima = [part.nan_to_num(-math.inf).max().item() for part in scores[row, : seen or 1].split(block_size)]
        wanted = [*sorted(best_first(maxima[:-1])[: count - 1]), len(maxima) - 1] if seen else []
        assert blocks[row].tolist() == wanted + [-1] * (count - len(wanted))


@pytest.mark.parametrize("format", ["fp8_index", "mxfp4_index"])
def test_only_visible_candidates_count_in_any_order_and_once(device, format):
    layer = problem(MIXED, format)
    layer[3].page_table[0, 1] = 999
    candidates = torch.stack([torch.randperm(40)[:14] for _ in range(7)])
    candidates[0] = torch.tensor([37, 36, 2**32 + 1, -1, 9, 9, 0, 38, 20, -7, 21, 3, 22, 23])
    candidates[3:5, :4], candidates[5] = torch.tensor([4, 0, 4, 2]), torch.arange(14)
    layer[1][1] = 0  # ties go to the lowest position
    out = poisoned_selection(7, 30)
    ks.select_tokens(*layer, 30, candidates=candidates, out=out, scratch_bytes=20_000)
    assert_same_selection(out, wanted_among(*layer, 30, candidates, 8))


def test_the_time_and_the_scratch_do_not_follow_the_table(kernels):
    q, weights, cache, batch = problem([(200, 1)], ragged=False)
    wide = ks.Batch(torch.nn.functional.pad(batch.page_table, (0, 16380)), batch.lengths)
    options = {"candidates": ints(3, 24)[None], "scratch_bytes": 9000}
    found = [ks.explain(ks.select_tokens, q, weights, cache, one, 4, **options) for one in (batch, wide)]
    assert found[0] == found[1]


def test_what_the_kernels_do_not_take_is_refused(kernels):
    layer, blocks = problem([(20, 1)], page_size=4), ints(0, 1)[None]
    with pytest.raises(ks.Unsupported, match="it takes pages of whole blocks, and the cache's hold 4 keys"):
        ks.select_tokens(*layer, 4, candidates=blocks)
    with pytest.raises(ks.Unsupported, match="candidates and candidates_out are both given"):
        ks.select_tokens(*layer, 4, candidates=blocks, candidates_out=blocks.clone())


@pytest.mark.parametrize("format", ["fp8_index", "mxfp4_index"])
def test_both_levels_at_the_models_sizes_replay_in_a_graph(gpu, format):
    layer, blocks = problem([(70_001, 2), (9000, 2)], format, ragged=False), torch.empty(4, 2048, dtype=torch.int32)
    later = (layer[0].flip(0), *layer[1:])

    def both():
        ks.select_tokens(*layer, 512, candidates_out=blocks)
        return ks.select_tokens(*later, 512, candidates=blocks, return_scores=True)

    graph, got = captured(both)
    layer[3].lengths.sub_(1234)
    graph.replay()
    seen = [keys for _, keys in reference.rows_of(layer[3], 4, 64)]
    assert torch.equal(blocks, reference.nominate(ks.index_scores(*layer), seen, 2048, 8))
    assert_same_selection(got, wanted_among(*later, 512, blocks, 8))
    shuffled = blocks[:, torch.randperm(2048)]
    assert_same_selection(ks.select_tokens(*later, 512, candidates=shuffled, return_scores=True), got)
