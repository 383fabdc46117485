"""Hopper's scorer with few heads, plain e4m3 or MXFP4 keys, and 256 dims; and hints for ragged batches."""

import pytest
import torch

import keysieve as ks
from keysieve.ops.indexer.selection import SELECT_TOKENS
from tests.helpers import FP8, alone, assert_same_selection, batch_of, filled, ints, same_bits
from tests.ops.select_tokens.test_sm90 import check_selection
from tests.ops.select_tokens.test_tokens import checked_scores


def problem(requests, format, heads, dim, page_size, **options):
    batch, rows = batch_of(requests, page_size, **options)
    scale = 0.02 if format == "e4m3" else 1.0
    cache = filled(ks.IndexCache.empty(batch.page_table.numel(), page_size, dim, format=format, scale=scale))
    q = torch.randn(rows, heads, dim).to(cache.buffer.dtype if "16" in format else FP8)
    return q, torch.randn(rows, heads), cache, batch


@pytest.mark.parametrize(
    ("format", "heads", "dim", "page_size", "rows"),
    [("bf16", 3, 256, 64, 37), ("e4m3", 2, 256, 5, 3), ("fp8_index", 11, 128, 64, 18), ("mxfp4_index", 32, 128, 64, 9)],
)
def test_scores_are_right_and_a_row_gets_the_same_bits_alone(tuned, format, heads, dim, page_size, rows):
    q, weights, cache, batch = problem([(900, rows), (70, 1)], format, heads, dim, page_size, max_queries=rows)
    batch.page_table[0, 3] = -1
    assert ks.explain(ks.index_scores, q, weights, cache, batch).backend == "sm90"
    scores = checked_scores(q, weights, cache, batch)
    last = slice(rows - 1, rows)
    got = ks.index_scores(q[last], weights[last], cache, alone(batch, len(q), rows - 1, page_size))
    assert same_bits(got[0, :900], scores[rows - 1, :900])


@pytest.mark.parametrize("rows", [1, 3, 700])
@pytest.mark.parametrize(
    ("format", "heads", "dim", "page_size"),
    [
        ("bf16", 4, 128, 64),
        ("bf16", 64, 256, 64),
        ("fp16", 1, 64, 16),
        ("e4m3", 4, 128, 128),
        ("e4m3", 4, 256, 64),
        ("fp8_index", 8, 128, 4),
        ("fp8_index", 16, 128, 64),
        ("mxfp4_index", 32, 128, 64),
        ("mxfp4_index", 64, 128, 8),
    ],
)
def test_long_requests(hopper, format, heads, dim, page_size, rows):
    layer = problem([(20_000, rows), (3001, rows)], format, heads, dim, page_size, ragged=False)
    assert ks.explain(ks.index_scores, *layer).backend == "sm90"
    checked_scores(*layer)
    check_selection(*layer, 512)


@pytest.mark.parametrize("device", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_hint_buffer_takes_ragged_batches_of_any_size(device, monkeypatch):
    hints, given = ks.HintBuffer(3, 8, draft_width=2), []
    operation = SELECT_TOKENS
    run = operation.run
    monkeypatch.setattr(operation, "run", lambda *some: (given.append(some[6:8]), run(*some)))
    for counts in ((1, 9, 2), (2, 1, 2), (0, 0, 0)):
        layer = problem([(50, count) for count in counts], "fp8_index", 32, 128, 64)
        before = hints._last_rows.clone()
        chosen = ks.select_tokens(*layer, 8, hint=hints)
        assert given[-1][1].tolist() == [row + 1 for count in counts for row in range(count)]
        assert torch.equal(given[-1][0], chosen.positions[ints(*counts).cumsum(0) - 1] if any(counts) else before)
        assert_same_selection(chosen, ks.select_tokens(*layer, 8))
        assert sum(counts) > 6 or torch.equal(hints.positions[: sum(counts)], chosen.positions)
    with pytest.raises(ValueError, match="HintBuffer for up to 3 requests; the batch has 4"):
        ks.select_tokens(*problem([(50, 2)] * 4, "fp8_index", 32, 128, 64), 8, hint=hints)
