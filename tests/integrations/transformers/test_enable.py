"""`enable` and `disable` themselves, and what they refuse."""

import copy
import functools
import io
import re
import sys

import pytest
import torch
import transformers

from keysieve.integrations.transformers import api, disable, enable, record
from tests.integrations.transformers.models import (
    FAMILIES,
    M3,
    V4,
    V32,
    assert_same_logits,
    build,
    cache_of,
    ours,
    prompts,
    stock,
)

GLM53 = "glm5_next_text"
IDS = prompts(6)["input_ids"]


def attributes(model):
    return [
        (sorted(vars(module)), len(module._forward_pre_hooks), len(module._forward_hooks)) for module in model.modules()
    ]


def is_enabled(model):
    return type(cache_of(model(IDS)).layers[0]).__name__ == "PagedLayer"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_weights_stay_and_disable_restores_the_model(family):
    model = build(family)
    logits, before = model(IDS).logits, (attributes(model), model.config.to_dict(), model.state_dict())
    assert enable(enable(model, fp8=True)) is model
    assert_same_logits(model(IDS).logits, logits)
    assert {name: weight.data_ptr() for name, weight in model.state_dict().items()} == {
        name: weight.data_ptr() for name, weight in before[2].items()
    }
    assert disable(disable(model)) is model
    assert (attributes(model), model.config.to_dict()) == before[:2]
    assert torch.equal(model(IDS).logits, logits)


def test_copies_are_independent_and_a_saved_model_is_stock(tmp_path):
    model, file = enable(build(V32)), io.BytesIO()  # the shared model may have hooks that do not pickle
    torch.save(model, file)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    model.save_pretrained(tmp_path)
    disable(model).model.layers[0].self_attn.o_proj.weight.data.zero_()
    for one in copies:
        assert is_enabled(one)
        assert_same_logits(one(IDS).logits, stock(V32)(IDS).logits)
        assert not is_enabled(disable(one))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not is_enabled(loaded)
    assert_same_logits(enable(loaded)(IDS).logits, stock(V32)(IDS).logits)


@pytest.mark.parametrize("wrap_first", [True, False])
def test_a_forward_that_accelerate_wraps_keeps_its_wrapper(wrap_first):
    model, calls = build(V32), []
    attention = model.model.layers[0].self_attn

    def wrap():
        attention._old_forward = attention.forward
        attention.forward = lambda **arguments: calls.append(1) or attention._old_forward(**arguments)

    for change in [wrap, functools.partial(enable, model)][:: 1 if wrap_first else -1]:
        change()
    assert is_enabled(model)
    assert not is_enabled(disable(model))
    assert len(calls) == 2


def with_foreign_attention():
    model = build(V32)
    attention = model.model.layers[1].self_attn
    attention.__class__ = type("Mine", (type(attention),), {})
    return model


def with_a_sharded_weight():
    model = build(V32)
    projection = model.model.layers[0].self_attn.o_proj
    projection.weight = torch.nn.Parameter(projection.weight.data.as_subclass(type("DTensor", (torch.Tensor,), {})))
    return model


def with_a_foreign_scorer():
    model = build(V4)
    model.model.layers[1].self_attn.compressor.indexer.scorer = torch.nn.Identity()
    return model


def with_a_shared_first_layer():
    model = build("glm_moe_dsa")
    model.model.layers[0].self_attn.indexer = None
    return model


def with_an_offloaded_layer(model):
    model.model.layers[2].to("meta")
    return model


MODELS = {
    "layer 0's o_proj.weight is sharded": with_a_sharded_weight,
    "model_types: axk2, deepseek_v32, deepseek_v4, glm5_next, glm5_next_text, glm_moe_dsa, hy_v4, minimax_m3_vl, "
    "minimax_m3_vl_text, qwen4_exp, qwen4_exp_text": lambda: torch.nn.Linear(1, 1),
    "config.index_kpool_always_select_tail is False": lambda: build(GLM53, index_kpool_always_select_tail=False),
    "config.layer_types has only linear attention": lambda: build(GLM53, layer_types=["linear_attention"] * 3),
    "layer 1's attention is a Mine": with_foreign_attention,
    "config.kv_lora_rank is 256 and config.qk_rope_head_dim is 64": lambda: build(V32, kv_lora_rank=256),
    "layer 1's compressor.indexer.scorer is a Identity": with_a_foreign_scorer,
    "layer 0 has no indexer": with_a_shared_first_layer,
    "layer 2's compressor is offloaded": lambda: with_an_offloaded_layer(build(V4)),
    "config.head_dim is 64; keysieve takes 512": lambda: build(V4, head_dim=64),
    "config.index_n_heads is 4; keysieve takes 2, one for each KV head": lambda: build(M3, index_n_heads=4),
    "config.index_local_blocks is 4; it takes 0 to 3": lambda: build(M3, index_local_blocks=4),
    "the model is torch.float16 on cpu; there keysieve takes torch.bfloat16": lambda: build(V32).half(),
}


@pytest.mark.parametrize("message", MODELS)
def test_an_unsupported_model_is_refused_unchanged(message):
    model = MODELS[message]()
    before = attributes(model)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        enable(model)
    assert attributes(model) == before


def test_a_refused_second_enable_leaves_the_first():
    model = enable(build(V32, index_head_dim=96))
    with pytest.raises(ValueError, match=r"config\.index_head_dim is 96; keysieve takes 128 with fp8=True"):
        enable(model, fp8=True)
    assert is_enabled(model)


def test_fp32_is_refused_where_kernels_run(kernels):
    model = enable(build(V32).to(torch.get_default_device()))  # a call may autocast it
    with pytest.raises(TypeError, match=r"the model is torch\.float32 on \S+ there keysieve takes torch\.bfloat16"):
        model(**prompts(6))


@pytest.mark.parametrize("version", ["4.57.1", "5.16.1"])
def test_an_older_release_is_refused(monkeypatch, version):
    model = build(V32)
    monkeypatch.setattr(api.transformers, "__version__", version)
    with pytest.raises(RuntimeError, match=rf"transformers is {version}; .* takes transformers 5\.17 or later"):
        enable(model)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
@pytest.mark.newest_only
def test_a_newer_release_is_taken_if_it_computes_the_same(monkeypatch, family):
    model = build(family)
    monkeypatch.setattr(api.transformers, "__version__", "5.28.0.dev0")
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        enable(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_logits(model(IDS).logits, stock(family)(IDS).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config, out: 1.01 * out, "does not match the stock one: the hidden states differ by"),
        (lambda config, out: out if out.shape[1] > 1 else -out, "the decoded states differ"),
        (lambda config, out: out.detach(), "the gradients differ"),
        (lambda config, out: -out if config.attention_bias else out, "the hidden states differ"),
        (lambda config, out: 1 / 0, "could not be compared with the stock one .ZeroDivisionError"),
    ],
    ids=["always", "in decode", "backward", "under an option", "failing"],
)
@pytest.mark.newest_only
def test_a_newer_release_is_refused_if_it_does_not(monkeypatch, change, message):
    model = build(V32, attention_bias=True)
    before, kind = attributes(model), type(model.model.layers[0].self_attn)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, **given: (change(self.config, forward(self, **given)[0]), None))
    monkeypatch.setattr(api.transformers, "__version__", "6.0.0")
    with pytest.raises(RuntimeError, match=rf"transformers is 6\.0\.0, .*{message}"):
        enable(model)
    assert attributes(model) == before


def test_without_transformers_the_import_says_what_it_needs(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("keysieve.integrations")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr("keysieve.integrations", None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"takes transformers 5\.17"):
        import keysieve.integrations.transformers  # noqa: F401


CALLS = {
    "the model is in training mode": lambda model, cache: model.train()(IDS, past_key_values=cache),
    "output_attentions is set": lambda model, cache: model(IDS, past_key_values=cache, output_attentions=True),
    "is_causal is False": lambda model, cache: model(IDS, past_key_values=cache, is_causal=False),
    "attention_mask is 4-D": lambda model, cache: model(IDS, torch.zeros(1, 1, 6, 12), past_key_values=cache),
    "attention_mask is a dict": lambda model, cache: model(IDS, {"full_attention": None}, past_key_values=cache),
    "shape [1, 6]; it takes [1, 12]": lambda model, cache: model(IDS, torch.ones(1, 6), past_key_values=cache),
    "attention_mask differs": lambda model, cache: model(IDS, torch.arange(12)[None], past_key_values=cache),
    "has 2 sequences, but the cache has 1": lambda model, cache: model(IDS.repeat(2, 1), past_key_values=cache),
    "1 sequences of 0 tokens": lambda model, cache: model(IDS[:, :0], past_key_values=cache),
    "cu_seq_lens_q is given": lambda model, _: model(IDS, cu_seq_lens_q=torch.tensor([0, 3, 6])),
    "the cache is a Cache": lambda model, cache: model(IDS, past_key_values=transformers.Cache(cache.layers)),
    "filled by the stock model": lambda model, _: model(IDS, past_key_values=cache_of(stock(V32)(IDS))),
    "fp8=False); this model takes 2 of": lambda _, cache: ours(V32, fp8=True)(IDS, past_key_values=cache),
    "the stock model cannot read it": lambda _, cache: stock(V32)(IDS, past_key_values=cache),
    "exactly one of input_ids or inputs_embeds": lambda model, _: model(),
    "only inside a call of the whole model": lambda model, _: model.model.layers[0].self_attn(torch.zeros(1, 1, 64)),
}


@pytest.mark.parametrize("message", CALLS)
def test_a_call_that_we_cannot_serve_is_refused_and_the_cache_survives(message):
    model = ours(V32)
    cache = cache_of(model(IDS))
    with pytest.raises((TypeError, ValueError, RuntimeError), match=re.escape(message)):
        CALLS[message](model, cache)
    assert_same_logits(model.eval()(IDS, past_key_values=cache).logits, stock(V32)(IDS.repeat(1, 2)).logits[:, 6:])


@pytest.mark.parametrize("failing", ["0.self_attn.o_b_proj", "1.mlp", "2.self_attn.o_b_proj"])
def test_a_cache_that_a_failed_call_left_is_refused(failing):
    model = ours(V4)
    cache = cache_of(model(IDS))
    with (
        model.model.layers.get_submodule(failing).register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        model(IDS, past_key_values=cache)
    with pytest.raises(ValueError, match="half written"):
        model(IDS, past_key_values=cache)


def test_a_compressor_that_is_offloaded_after_enable_is_refused():
    model = with_an_offloaded_layer(ours(V4))
    with pytest.raises(ValueError, match="layer 2's compressor is offloaded"):
        model(IDS)


def test_record_takes_an_enabled_model_once():
    with pytest.raises(ValueError, match="after enable"):
        record(stock(V32)).__enter__()
    model = ours(V32)
    with record(model), pytest.raises(ValueError, match="being recorded already"):
        record(model).__enter__()
