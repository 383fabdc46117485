"""The start-up check and batch invariance, in the released vLLM."""

import functools
import os
from unittest import mock

import pytest

from keysieve.integrations.engines.plugin import NotServed
from keysieve.integrations.engines.vllm import worker
from tests.integrations.engines.vllm import faults
from tests.integrations.engines.vllm.growing import generated_with_a_growing_cache
from tests.integrations.engines.vllm.invariance import digests_alone_and_among
from tests.integrations.engines.vllm.scenario import forked, generated, start, with_caches_compared


def with_a_fault(fault, stages, **options):
    """What is generated, the stages that then served a call on each rank, and each rank's faults."""
    getattr(faults, fault)()
    return generated("deepseek-v3.2", stages, **options)


@functools.cache
def stock(fault="wrong_attention", **options):
    return forked(with_a_fault, fault, "", **options).tokens


@pytest.mark.parametrize(
    ("fault", "stage", "reason"),
    [
        ("scale_in_base_two", "attention", "it disagrees with the engine: a row differs from the engine's by"),
        ("missing_attribute", "indexer", "it raised AttributeError: a chunk has no attribute 'max_seqlen_k'"),
        ("wrong_attention", "attention", "it disagrees with the engine: a row differs from the engine's by"),
        ("wrong_selection", "indexer", "it disagrees with the engine: a row selects 128 keys and the engine 128, of"),
        ("wrong_queries", "queries", "it disagrees with the engine: a row differs from the engine's by 2 of its norm"),
        ("wrong_slots", "indexer", "attention disagrees with the engine's after our selection"),
    ],
)
def test_a_faulty_stage_steps_back_and_the_results_are_stocks(fault, stage, reason):
    ours = forked(with_a_fault, fault, "all")
    assert [{name: why[: len(reason)] for name, why in rank.items()} for rank in ours.faults] == [{stage: reason}]
    others = {"attention", "indexer", "queries"} - {stage} | ({"topk"} if stage == "indexer" else set())
    assert ours.calls == [{(name, "served") for name in others}]
    assert ours.tokens == (stock(fault) if fault in ("scale_in_base_two", "missing_attribute") else stock())


def test_one_ranks_fault_is_every_ranks():
    ours = forked(with_a_fault, "wrong_attention_on_rank_1", "all", tensor_parallel_size=2)
    first, second = (rank["attention"] for rank in ours.faults)
    assert first == f"on rank 1, {second}"
    assert ours.calls == [{("indexer", "served"), ("queries", "served")}] * 2
    assert ours.tokens == stock(tensor_parallel_size=2)


def test_a_check_that_cannot_run_trusts_nothing():
    ours = forked(with_a_fault, "no_warm_up_helper", "all")
    assert (ours.tokens, ours.calls) == (stock(), [set()])
    assert ours.faults[0]["indexer"].startswith("the start-up check cannot run: AttributeError")


def with_rank_1_bare():
    enter = worker.enter
    with mock.patch.object(worker, "enter", lambda plugin, wrapper: wrapper.rpc_rank or enter(plugin, wrapper)):
        return generated("deepseek-v3.2", "all", tensor_parallel_size=2)


def test_a_rank_without_the_plugin_is_not_waited_for():
    ours = forked(with_rank_1_bare)
    assert (ours.tokens, ours.calls) == (stock(tensor_parallel_size=2), [set(), set()])
    assert ours.faults[0]["attention"] == "rank 1 runs without the plugin"


def with_variables(variables, function, *arguments, **options):
    os.environ |= variables
    return function(*arguments, **options)


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("KEYSIEVE_STRICT", "KEYSIEVE_STRICT is set, and keysieve does not serve attention: it disagrees"),
        ("VLLM_BATCH_INVARIANT", "VLLM_BATCH_INVARIANT needs keysieve's attention stage, but it disagrees"),
    ],
)
def test_where_a_stage_must_be_ours_its_fault_stops_the_start_up(variable, message):
    with pytest.raises(NotServed, match=message):
        forked(with_variables, {variable: "1"}, with_a_fault, "wrong_attention", "all")


@pytest.mark.parametrize(("model", "cache"), [("glm-5", "auto"), ("deepseek-v4", "fp8"), ("minimax-m3", "auto")])
def test_the_check_leaves_the_caches_and_the_requests_as_it_found_them(model, cache):
    assert forked(with_caches_compared, model, kv_cache_dtype=cache) == {"written": True, "same": True, "requests": 0}


def test_the_check_maps_its_blocks_of_a_growing_cache_and_gives_them_back():
    ours, (before, during, after) = forked(generated_with_a_growing_cache, "deepseek-v3.2", "all")
    assert (ours.tokens, ours.faults, len(ours.calls[0])) == (stock(), [{}], 3)
    assert before == after < during


def invariant_digests(stages):
    engine, _ = start("glm-5", stages, {"index_n_heads": 2}, enable_prefix_caching=False)
    return digests_alone_and_among(engine, 150, [5, 40, 9])


def test_in_batch_invariant_mode_a_request_has_the_same_bits_among_others():
    alone, among = forked(with_variables, {"VLLM_BATCH_INVARIANT": "1"}, invariant_digests, "all")
    assert len(alone) == 3 * 2
    assert alone == among


def test_without_the_plugin_the_engine_refuses_that_mode():
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)batch.invarian"):
        forked(with_variables, {"VLLM_BATCH_INVARIANT": "1"}, invariant_digests, "")
