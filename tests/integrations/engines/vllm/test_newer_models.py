"""The plugin on the released vLLM's layers of DeepSeek-V4.1, GLM-5.3-Flash and Qwen3.8-Flash-Next."""

import types
from unittest import mock

import pytest
import torch

from keysieve.integrations.engines.hooks import install
from keysieve.integrations.engines.plugin import EnginesTurn, Plugin, suspended
from keysieve.integrations.engines.trial import Trial
from keysieve.integrations.engines.vllm import step, tokens
from keysieve.integrations.engines.vllm.families import family_of
from tests.helpers import ints
from tests.integrations.engines.vllm import scenario
from tests.integrations.engines.vllm.compiled import top_k_per_row_prefill


def served(*arguments, **options):
    from tests.integrations.engines.vllm.newer import serving

    return scenario.forked(serving, *arguments, **options)


def test_deepseek_v41():
    """Its five layers have a window alone, select, nominate candidates, select among those, and share that."""
    result = served(scenario.shadowed, "deepseek-v4.1", (3, 100), kv_cache_dtype="fp8")
    scenario.assert_agrees(result)
    scenario.assert_served_all(result)
    assert result["log"] == ["keysieve serves these stages of this model: attention, indexer."]


def test_rows_that_v41s_ranks_share_out_stay_the_engines():
    shared_out = types.SimpleNamespace(prefill=types.SimpleNamespace(row_shard_sizes=(64, 64)))
    context = types.SimpleNamespace(attn_metadata={"keys": shared_out})
    layer = types.SimpleNamespace(candidate_blocks=None, k_cache=types.SimpleNamespace(prefix="keys"))
    with mock.patch.object(step, "current", return_value=(context, step.Step())), pytest.raises(EnginesTurn):
        tokens.forward_on_hopper(layer, None, None, None, None)


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_glm_53_flash_generates_what_stock_does(cache):
    stock, ours = (served(scenario.generated, "glm-5.3-flash", on, kv_cache_dtype=cache) for on in ("", "all"))
    assert (ours.tokens, ours.faults) == (stock.tokens, [{}])
    assert ours.calls[0] - {("attention", "left")} == {("attention", "served"), ("topk", "served")}


def qwens_selections(dtype, drafts):
    """(The engine's, ours) for two decoding requests and two prompts, and how a trial went."""
    from vllm.models.qwen4_exp.nvidia.ops import qsa_indexer as theirs

    def top_k(logits, visible, token_topk, ratio, out, *_, **__):
        top_k_per_row_prefill(logits, [0] * len(out), visible, out, len(out), 0, 0, token_topk // ratio)

    theirs._topk, plugin = top_k, Plugin("vllm", "all")
    install(plugin, family_of(types.SimpleNamespace(model_type="qwen4_exp_text")).hooks)
    torch.manual_seed(0)
    requests = (700, drafts), (30, drafts), (500, 9), (11, 11)  # tokens, and how many of those are new
    visible = torch.cat([torch.arange(length - new + 1, length + 1) // 4 for length, new in requests]).int()
    starts, decodes = ints(0, *(new for _, new in requests)).cumsum(0).int(), 2 * drafts
    q, pages = torch.randn(len(visible), 4, 128).to(dtype), torch.randn(48, 16, 1, 128).to(dtype)
    table, lists = torch.randperm(48).int().view(4, 12), torch.full((2, len(visible), 16), 7, dtype=torch.int32)

    def select(out):
        rows = slice(0, decodes)
        theirs.qsa_select_paged_decode(q[rows], pages, table[:2], visible[rows], 64, 4, drafts, out[rows])
        rows = slice(decodes, None)
        theirs.qsa_select_paged_prefill(q[rows], pages, table[2:], starts[2:], visible[rows], 64, 4, 11, out[rows], 700)

    with suspended():
        select(lists[0])
    plugin.trial = Trial(["indexer"], keeps_ours=True)
    select(lists[1])
    return *lists.sort().values.tolist(), plugin.trial.found["indexer"]


@pytest.mark.parametrize(("dtype", "drafts"), [(torch.bfloat16, 1), (torch.float8_e4m3fn, 3)])
def test_qwens_indexer(dtype, drafts):
    theirs, ours, found = scenario.forked(qwens_selections, dtype, drafts)
    assert ours == theirs
    assert (found.calls, found.rows, found.fault) == (2, len(ours), None)
