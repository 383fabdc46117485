"""The plugin inside a vLLM that takes this CPU for an A100, and so has no kernels of its own to fall back on."""

import pytest
import torch

import keysieve as ks
from keysieve.integrations.engines.plugin import NotServed
from tests.integrations.engines.vllm import hopper
from tests.integrations.engines.vllm.scenario import (
    assert_agrees,
    assert_nothing_fell_back,
    forked,
    generated,
    shadowed,
    start,
)

FP8 = {"kv_cache_dtype": "fp8"}
SET_UPS = [("deepseek-v3.2", {}), ("deepseek-v3.2", FP8), ("glm-5", {}), ("deepseek-v4", FP8)]


def on_ampere(function, *arguments, **options):
    hopper.become_ampere()
    return function(*arguments, **options)


def test_without_the_plugin_the_engine_refuses():
    with pytest.raises(ValueError, match="No valid attention backend"):
        forked(on_ampere, start, "deepseek-v3.2", "off")


@pytest.mark.parametrize(("model", "options"), [*SET_UPS, ("minimax-m3", {})])
def test_each_layer_agrees(model, options):
    result = forked(on_ampere, shadowed, model, (9, 300 if model == "minimax-m3" else 170), **options)
    assert_agrees(result, 0.01, rows=20)
    assert_nothing_fell_back(result)


@pytest.mark.parametrize(("model", "options"), SET_UPS)
def test_it_generates_what_the_stock_engine_does_on_hopper(model, options):
    sparse_only = {"attention_config": {"sparse_mla_force_mqa": True}}
    ours, stock = (
        forked(on_ampere, generated, model, "all", **options),
        forked(generated, model, "off", **sparse_only, **options),
    )
    assert [tokens for tokens, _ in ours.tokens] == [tokens for tokens, _ in stock.tokens]
    assert [total for _, total in ours.tokens] == pytest.approx([total for _, total in stock.tokens], abs=0.1)


def test_drafts_are_served():
    drafts = {"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 1}}
    assert_nothing_fell_back(forked(on_ampere, shadowed, "deepseek-v3.2", (9, 170), **drafts))


@pytest.mark.parametrize(
    ("stages", "options", "reason"),
    [
        ("indexer", {}, "vLLM on sm_80 needs keysieve's attention stage, but KEYSIEVE_PLUGIN leaves it out"),
        ("all", {"dtype": "float16"}, "neither vLLM nor keysieve serves a model in torch.float16"),
        ("all", {"attention_backend": "FLASHMLA_SPARSE"}, "the attention back end FLASHMLA_SPARSE was asked for"),
    ],
)
def test_what_cannot_be_served_is_named_at_start_up(stages, options, reason):
    with pytest.raises(NotServed, match=reason):
        forked(on_ampere, start, "deepseek-v3.2", stages, **options)


def with_a_wrong_kernel(name):
    right = getattr(ks, name)
    wrong = {
        "sparse_attention": lambda q, **options: right(2 * q, **options),
        "select_tokens": lambda q, weights, *rest, **options: right(q, -weights, *rest, **options),
    }
    setattr(ks, name, wrong[name])
    start("deepseek-v3.2")


@pytest.mark.parametrize(("name", "stage"), [("sparse_attention", "attention"), ("select_tokens", "indexer")])
def test_the_reference_stops_a_wrong_kernel_at_start_up(name, stage):
    with pytest.raises(NotServed, match=f"{stage} stage, but it disagrees with the reference"):
        forked(on_ampere, with_a_wrong_kernel, name)


def error_of_an_fp8_wo_a():
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config
    from vllm.models.deepseek_v4.common.grouped_wo_a import DeepseekV4GroupedWoA

    engine, _ = start("deepseek-v4", **FP8)
    config = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
    with set_current_vllm_config(engine.llm.llm_engine.vllm_config):
        layer = DeepseekV4GroupedWoA(384, 256, n_groups=1, bias=False, quant_config=config, prefix="wo_a")
    codes, scales = torch.randn(256, 384).to(torch.float8_e4m3fn), torch.arange(1.0, 7).view(2, 3)
    layer.weight.data.copy_(codes), layer.weight_scale_inv.data.copy_(scales)
    layer.quant_method.process_weights_after_loading(layer)
    expected = codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return layer.weight.dtype, float((layer.weight - expected).abs().max())


def test_an_fp8_wo_a_is_kept_in_bf16():
    assert forked(on_ampere, error_of_an_fp8_wo_a) == (torch.bfloat16, 0.0)
