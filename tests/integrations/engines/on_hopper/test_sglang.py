"""A random DeepSeek-V3.2 with the released attention shapes in the released SGLang's scheduler and model runner."""

import pytest

from tests.integrations.engines.sglang import borrowed
from tests.integrations.engines.sglang.scenario import generated

OPTIONS = {"context_length": 40960, "max_total_tokens": 65536, "chunked_prefill_size": 4096, "enable_metrics": True}
OPTIONS |= {"disable_cuda_graph": False, "mem_fraction_static": 0.9}


@pytest.mark.parametrize("cache", ["bfloat16", "fp8_e4m3"])
def test_every_stage_passes_the_check_and_the_shadow(cache):
    variables = {"KEYSIEVE_STRICT": "1", "KEYSIEVE_SHADOW": "1"}
    how = {"config": {"layers": 3}, "variables": variables, "set_up": borrowed.install, "lengths": (9, 9000, 33000)}
    ours = generated("all", kv_cache_dtype=cache, **how, **OPTIONS)
    assert [len(tokens) for tokens, _ in ours.tokens] == [6] * 3
    assert {("indexer", "served"), ("attention", "served")} <= ours.calls
    shadowed = {key[1::2]: count for key, count in ours.metrics.items() if key[0] == "keysieve_shadow_calls_total"}
    assert min(shadowed["indexer", "agreed"], shadowed["attention", "agreed"]) > 0
    assert sum(count for (_, result), count in shadowed.items() if result != "agreed") == 0
