"""The plugin in the released SGLang's own scheduler and model runner."""

import functools

import pytest

from keysieve.integrations.engines.plugin import NotServed
from tests.integrations.engines.sglang.scenario import generated
from tests.integrations.engines.vllm import faults

SERVED = {(stage, "served") for stage in ("topk", "indexer", "attention")}


@functools.cache
def stock(**options):
    return generated("", **options).tokens


@pytest.mark.parametrize("options", [{}, {"kv_cache_dtype": "fp8_e4m3"}], ids=str)
def test_it_generates_what_stock_does(options):
    ours = generated("all", variables={"KEYSIEVE_STRICT": "1"}, **options)
    assert (ours.tokens, ours.calls, ours.metrics) == (stock(**options), SERVED, {})


@pytest.mark.parametrize(("fault", "stage"), [(faults.wrong_attention, "attention"), (faults.wrong_slots, "indexer")])
def test_a_wrong_stage_steps_back_and_the_results_are_stocks(fault, stage):
    ours = generated("all", fault)
    assert {name: why.partition(":")[0] for name, why in ours.faults.items()} == {stage: "it disagrees with the engine"}
    assert (ours.tokens, ours.calls) == (stock(), SERVED - {(stage, "served")})


def test_strictly_it_stops_the_start_up():
    with pytest.raises(NotServed, match="does not serve attention: it disagrees with the engine"):
        generated("all", faults.wrong_attention, variables={"KEYSIEVE_STRICT": "1"})


def test_the_counters_and_the_shadow_reach_the_engines_metrics():
    ours = generated("all", variables={"KEYSIEVE_SHADOW": "0.5"}, enable_metrics=True)
    layers, decode_steps = 2, 5
    assert ours.tokens == stock()
    assert ours.metrics["keysieve_calls_total", "topk", "served", None] == layers * decode_steps
    for stage, _ in SERVED:
        assert ours.metrics["keysieve_stage_served", stage, None, None] == 1
        assert ours.metrics["keysieve_shadow_calls_total", stage, None, "agreed"] > 0
        assert ours.metrics["keysieve_shadow_calls_total", stage, None, "disagreed"] == 0
