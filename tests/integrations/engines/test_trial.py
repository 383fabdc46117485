"""Comparing calls with an engine's: what counts as the same, and what the model then goes on with."""

import math

import pytest
import torch

import keysieve as ks
from keysieve.integrations.engines import agreement, ties
from keysieve.integrations.engines.plugin import EnginesTurn, Plugin
from keysieve.integrations.engines.shadow import Shadow
from keysieve.integrations.engines.trial import Trial, pin, will_return, will_write
from keysieve.integrations.engines.vllm import watched
from tests.helpers import filled, ints

SCORES = torch.tensor([[9.0, 7, 5, 5.01, 4.9, 1, -math.inf]])


@pytest.mark.parametrize(
    ("theirs", "tied", "agrees"),
    [
        ([2, -1, 0, 1], 0, True),
        ([0, 1, 2, -7], 0, True),
        ([3, 1, 0, -1], 1, True),
        ([0, 1, 4, -1], 0, False),  # a near miss
        ([0, 2, 3, -1], 0, False),  # a better key is lost, though the last two tie
        ([0, 1, -1, -1], 0, False),
        ([0, 1, 2, 3], 0, False),
        ([0, 1, 1, -1], 0, False),
        ([0, 1, 6, -1], 0, False),  # a key that the row does not see
        ([0, 1, 7000, -1], 0, False),  # a slot, where a position was
    ],
)
def test_lists_agree_in_any_order_and_if_only_ties_differ(theirs, tied, agrees):
    for pair in ((ints(0, 1, 2, -1), ints(*theirs)), (ints(*theirs), ints(0, 1, 2, -1))):
        found = agreement.of_lists(pair[0][None], pair[1][None], lambda _: SCORES)
        assert (found.rows, found.tied_rows, found.fault is None) == (1, tied, agrees)


def test_one_wrong_list_is_found_among_many_that_tie():
    ours = ints(0, 1, 2).repeat(50, 2, 1)
    theirs = ints(0, 1, 3).repeat(50, 2, 1)
    theirs[31, 1] = ints(0, 4, 5)
    asked = []
    found = agreement.of_lists(ours, theirs, lambda row: asked.append(row) or SCORES.repeat(2, 1))
    assert (asked, found.fault.partition(", and ties")[0]) == (
        [31],
        "a row selects 3 keys and the engine 3, of which 1 are the same",
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "rows", "error"),
    [
        ([[3, 4.1], [0, 0]], [[3, 4], [0, 0]], 2, 0.02),
        ([[3, 5], [1, 1]], [[3, 4], [1, 1]], 2, 0.2),
        ([[math.nan, 4]], [[3, 4]], 1, math.inf),
        ([[0, 0], [3, 4]], [[math.nan, 0], [3, 4]], 1, 0),
    ],
)
def test_vectors_agree_within_an_error_in_each_row(ours, theirs, rows, error):
    found = agreement.of_vectors(torch.tensor(ours), torch.tensor(theirs))
    assert (found.rows, found.worst_error) == (rows, pytest.approx(error, rel=1e-4))
    assert (found.fault is None) == (error < 0.03)


def filling(out, value, watch=False):
    def call():
        if watch:
            will_write(out)
        out.fill_(value)

    return call


@pytest.mark.parametrize(("keeps_ours", "kept"), [(False, 1.01), (True, 1.0)])
def test_the_model_goes_on_with_the_results_that_were_asked_for(keeps_ours, kept):
    out, trial = torch.zeros(1000, 4), Trial(["attention"], keeps_ours, timed=True)
    trial.run("attention", filling(out, 1, watch=True), filling(out, 1.01))
    found = trial.found["attention"]
    assert (found.calls, found.wrong_calls, found.rows, min(found.microseconds) > 0) == (1, 0, 125, True)
    assert out.unique().tolist() == pytest.approx([kept])


def test_an_engine_that_no_longer_writes_an_output_disagrees():
    out, trial = torch.full((3, 4), 5.0), Trial(["attention"])
    trial.run("attention", filling(out, 1, watch=True), lambda: None)
    assert trial.found["attention"].wrong_calls == 1


def returning(out):
    return lambda: will_return(lambda result, some: some(result)) or out


def test_every_row_has_its_turn():
    trial, theirs = Trial(["attention"]), torch.ones(1000, 4)
    for _ in range(8):
        assert trial.run("attention", returning(theirs.index_fill(0, torch.tensor(333), 2)), lambda: theirs) is theirs
    assert trial.found["attention"].wrong_calls == 1


def test_a_result_of_another_shape_disagrees():
    trial = Trial(["attention"])
    trial.run("attention", returning(torch.ones(3, 2)), lambda: torch.ones(3, 1))
    assert trial.found["attention"].fault == "some rows have the shape [3, 2], and the engine's [3, 1]"


def test_a_pinned_method_runs_once_in_each_trial():
    trial, layer = Trial(["indexer"], keeps_ours=True), type("Layer", (), {"advance": lambda _: next(counter)})()
    counter = iter(torch.arange(1.0, 9).view(-1, 1, 1))

    def ours():
        pin(layer, "advance", state := layer.advance())
        return returning(state)()

    assert [float(trial.run("indexer", ours, lambda: layer.advance())) for _ in range(2)] == [1, 2]
    assert (trial.found["indexer"].wrong_calls, vars(layer)) == (0, {})


@pytest.mark.parametrize("of_blocks", [False, True])
def test_the_reference_follows_no_page_past_a_rows_length(monkeypatch, of_blocks):
    """vLLM maps its cache as it grows, and a table may still name pages that are unmapped."""
    cache, batch = ks.IndexCache(torch.randn(8, 64, 128).bfloat16()), ks.Batch(ints(1, 0, 7, 6)[None], ints(70))
    q, read, pages = torch.randn(2, 2, 128).bfloat16(), ks.IndexCache.read, set()
    monkeypatch.setattr(ks.IndexCache, "read", lambda own, at: pages.update((at // 64).tolist()) or read(own, at))
    scores = ties.of_blocks(q, cache, batch, 16) if of_blocks else ties.of_tokens(q, torch.ones(2, 2), cache, batch)
    assert (int(scores(1)[0].isfinite().sum()), pages) == (5 if of_blocks else 70, {0, 1})


def test_scores_follow_their_keys_to_slots():
    cache, batch = filled(ks.IndexCache.empty(4, 64)), ks.Batch(ints(2, 0, 3, 1).view(2, 2), ints(70, 66))
    given = torch.randn(2, 4, 128).to(torch.float8_e4m3fn), torch.randn(2, 4), cache, batch
    by_slot, by_position = ties.of_slots(*given)(1)[0], ties.of_tokens(*given)(1)[0]
    assert torch.equal(torch.cat([by_slot[192:], by_slot[64:66]]), by_position[:66])
    assert int(by_slot.isfinite().sum()) == 66


def tokens(out, **more):
    cache, batch = filled(ks.IndexCache.empty(4, 64)), ks.Batch(ints(2, 0, 3)[None], ints(190))
    q, weights = torch.randn(len(out), 4, 128).to(torch.float8_e4m3fn), torch.randn(len(out), 4)
    return lambda: watched.select_tokens(q, weights, cache, batch, out, None, **more)


def blocks(out):
    cache, batch = filled(ks.IndexCache(torch.empty(4, 64, 128).bfloat16())), ks.Batch(ints(2, 0, 3)[None], ints(190))
    q = torch.randn(len(out), 2, 128).bfloat16()
    return lambda: watched.select_blocks(q, cache, batch, out.shape[2], out, block_size=16)


def logits(out):
    scores = torch.randn(len(out), 200)
    return lambda: watched.topk(scores, out.shape[1], out, *(torch.full((len(out),), n).int() for n in (150, 40)))


def candidates(out):
    return tokens(torch.empty(len(out), 8, dtype=torch.int32), candidates_out=out, block_size=8)


@pytest.mark.parametrize(("make", "shape"), [(tokens, (8,)), (blocks, (2, 4)), (logits, (8,)), (candidates, (4,))])
def test_each_kind_of_selection_tells_a_wrong_key_from_another_order(make, shape):
    torch.manual_seed(0)
    out = torch.zeros(5, *shape, dtype=torch.int32)
    ours = make(out)

    def wrong():
        ours()
        last = out.view(-1, shape[-1])[-1]
        last[0] = min(set(range(12)) - set(last.tolist()))

    for theirs, wrong_calls in ((lambda: (ours(), out.copy_(out.flip(-1))), 0), (wrong, 1)):
        trial = Trial(["indexer"])
        trial.run("indexer", ours, theirs)
        assert (trial.found["indexer"].wrong_calls, trial.found["indexer"].rows >= 5) == (wrong_calls, True)


def test_with_dummy_weights_any_keys_tie():
    out, trial = torch.zeros(300, 4, dtype=torch.int32), Trial(["topk"])
    ours = lambda: watched.topk(torch.zeros(300, 50), 4, out, torch.full((300,), 50).int())  # noqa: E731
    trial.run("topk", ours, lambda: out.copy_(ints(9, 49, 30, 7)))
    assert (trial.found["topk"].fault, trial.found["topk"].tied_rows) == (None, 100)


def shadowed(monkeypatch, share, theirs):
    """A guarded function whose own result is 1, and a shadow of its plugin."""
    monkeypatch.setenv("KEYSIEVE_SHADOW", share)
    plugin = Plugin("toy", "all")
    plugin.starting = False

    def ours(served=True):
        if not served:
            raise EnginesTurn
        return torch.ones(1, 1)

    return (
        plugin,
        plugin.guard("attention", "toy", ours, theirs, lambda *_: will_return(lambda out, some: some(out))),
        Shadow(plugin),
    )


def test_the_shadow_takes_its_share_of_the_eager_steps_alone_and_keeps_our_results(monkeypatch, caplog):
    plugin, attend, shadow = shadowed(monkeypatch, "0.1", lambda: torch.full((1, 1), 2.0))
    for step in range(301):
        plugin.trial = shadow.next_step()
        if step % 3 == 0:  # the others are a graph's replays
            assert [float(attend()) for _ in range(2)] == [1, 1]
    assert (shadow.trial.found["attention"].wrong_calls, plugin.calls.total()) == (2 * 10, 2 * 101)
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "keysieve's attention stage disagreed with the engine"
    ]


def test_a_shadow_that_runs_out_of_memory_does_not_stop_the_server(monkeypatch, caplog):
    def theirs():
        raise torch.OutOfMemoryError("no room")

    plugin, attend, shadow = shadowed(monkeypatch, "1", theirs)
    plugin.trial = shadow.next_step()
    assert [float(attend()) for _ in range(2)] == [1, 1]
    assert (shadow.failed, len(caplog.messages)) == ({"attention": 2}, 1)


def test_a_call_that_is_handed_back_runs_once(monkeypatch):
    ran = []
    plugin, attend, shadow = shadowed(monkeypatch, "1", lambda served: ran.append(served))
    plugin.trial = shadow.next_step()
    attend(False)
    assert (ran, shadow.trial.found["attention"].calls) == ([False], 0)
