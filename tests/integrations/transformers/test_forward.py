"""Our logits and selections against those of transformers' own forward pass."""

import copy
import gc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import models as real_widths
from keysieve.integrations.transformers import enable, record, step
from tests.conftest import EMULATED, GPU
from tests.helpers import relative_error
from tests.integrations.transformers.models import (
    FAMILIES,
    HYBRID,
    LEFT_PADDING,
    M3,
    assert_same_logits,
    budget_name,
    build,
    cache_of,
    config_of,
    each_alone,
    ours,
    prompts,
    randomised,
    stock,
)

families = pytest.mark.parametrize("family", FAMILIES)
pytestmark = pytest.mark.usefixtures("no_gradients")

EMULATED_FP8 = {"deepseek_v32": [False], "deepseek_v4": [True], "minimax_m3_vl_text": [False], "axk2": [True]}
EMULATED_FP8 |= {"glm5_next_text": [True], "qwen4_exp_text": [False]}


def only_sparse(family):
    """Without linear layers, whose convolutions count padding, and whose chunks are square."""
    return build(family, layer_types=["full_attention"] * 3) if family in HYBRID else stock(family)


@families
@pytest.mark.parametrize(("length", "use_cache"), [(1, True), (3, False), (70, True)])
def test_a_single_prompt(family, length, use_cache):
    ids = prompts(length)["input_ids"]
    assert_same_logits(ours(family)(ids, use_cache=use_cache).logits, stock(family)(ids).logits)


@families
def test_the_selection_matters_to_these_models(family):
    ids, dense = prompts(70)["input_ids"], build(family, **{budget_name(family): 100})
    assert (dense(ids).logits - stock(family)(ids).logits).abs().max() > 0.1


@families
@pytest.mark.newest_only
def test_a_padded_batch_in_several_runs_of_rows(family, monkeypatch):
    monkeypatch.setattr(step, "_ROWS_AT_ONCE", 40)
    inputs = prompts(41, 2, 30, side="left" if family in LEFT_PADDING else "right")
    got, real = ours(family)(**inputs).logits, inputs["attention_mask"].bool()
    assert_same_logits(got[real], stock(family)(**inputs).logits[real])
    assert got.isfinite().all()


@families
@pytest.mark.slow
@pytest.mark.oldest_on("deepseek_v4", "qwen")
def test_with_padding_anywhere_a_sequence_gets_what_it_would_alone(family):
    inputs = prompts(44, 39, 44)
    mask = inputs["attention_mask"]
    mask[0, 9:16], mask[0, -3:], mask[2] = 0, 0, 0
    model = only_sparse(family)
    got = enable(copy.deepcopy(model))(**inputs, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    for row, ids in enumerate(each_alone(inputs)[:2]):
        assert_same_logits(got[row, mask[row].bool()], model(ids).logits[0])


@families
@pytest.mark.slow
@pytest.mark.oldest_on("deepseek_v4", "qwen")
def test_chunks_of_any_size_on_a_kept_cache(family):
    model, inputs, cache, chunks, start = ours(family), prompts(90, 77), None, [], 0
    for end in (1, 3, 14, 15, 16, 35, 64, 65, 90):  # the second sequence starts at 13, and a page ends at 64
        output = model(inputs["input_ids"][:, start:end], inputs["attention_mask"][:, :end], None, cache)
        cache, start = cache_of(output), end
        chunks.append(output.logits)
    for got, ids in zip(torch.cat(chunks, 1), each_alone(inputs), strict=True):
        assert_same_logits(got[-ids.shape[1] :], stock(family)(ids).logits[0])


@families
def test_embeddings_hidden_states_and_a_bare_decoder(family):
    embeddings, decoder = torch.randn(2, 20, 64), enable(copy.deepcopy(stock(family).model))
    got, wanted = (one(inputs_embeds=embeddings, output_hidden_states=True) for one in (decoder, stock(family).model))
    torch.testing.assert_close(got.hidden_states, wanted.hidden_states, rtol=0, atol=1e-4)


@pytest.mark.parametrize("model_type", ["minimax_m3_vl", "qwen4_exp"])
def test_the_text_decoder_of_a_vision_model(model_type):
    model, inputs = randomised(real_widths.with_vision(model_type, config_of(f"{model_type}_text"))), prompts(30)
    wanted = model(**inputs).logits
    with record(enable(model)) as chosen:
        assert_same_logits(model(**inputs).logits, wanted)
    assert list(chosen) == [1, 2]


def test_an_up_projection_that_is_not_a_plain_linear():
    """As in a quantised checkpoint, or under LoRA."""

    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, inputs = build("deepseek_v32"), prompts(20)
    model.model.layers[0].self_attn.kv_b_proj.__class__ = Doubled
    wanted = model(**inputs).logits
    assert_same_logits(enable(model)(**inputs).logits, wanted)


def test_qwen_pools_the_angles_of_an_images_positions():
    inputs, positions = prompts(30, 30), torch.randint(40, (3, 2, 30))
    got, wanted = (one(inputs["input_ids"], position_ids=positions) for one in (ours(HYBRID[1]), stock(HYBRID[1])))
    assert_same_logits(got.logits, wanted.logits)


def test_qwens_ngram_embeddings_keep_their_state_and_their_padding():
    ngrams = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "heads_per_ngram": 2, "eos_token_id": 255}
    model, inputs = build(HYBRID[1], **ngrams), prompts(20, 13)
    wanted = model.generate(**inputs, max_new_tokens=6)
    assert torch.equal(enable(model).generate(**inputs, max_new_tokens=6), wanted)


def pools_of(tokens):
    """The whole pools of 4 among an indexer's positions, or within its mask."""
    if tokens.dim() == 3:
        tokens = (tokens[..., None] == torch.arange(50)).any(2)
    else:
        tokens = tokens[:, 0] if tokens.dtype == torch.bool else tokens[:, 0] == 0
    whole = tokens[..., :48].unflatten(2, (12, 4)).all(3)
    return torch.where(whole, torch.arange(12), -1).topk(2).values


@families
def test_the_recorded_selections_are_the_stock_indexers(family):
    inputs, model, wanted = prompts(50), build(family), {}
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            layer = int(name.partition("layers.")[2][0])
            module.register_forward_hook(lambda _, __, out, layer=layer: wanted.update({layer: out}))
    model(**inputs)
    with record(enable(model)) as chosen:
        model(**inputs)
    for layer, kind in enumerate(FAMILIES[family].get("indexer_types", ())):
        if kind == "shared":
            wanted[layer] = wanted[layer - 1]
    assert sorted(chosen) == sorted(wanted)
    for layer, theirs in wanted.items():
        theirs = theirs[0] if isinstance(theirs, tuple) else theirs
        if family in HYBRID:
            theirs = pools_of(theirs)
        elif theirs.dim() == 4:
            theirs = theirs.transpose(1, 2)
        else:  # early rows may hold future positions
            theirs = torch.where(theirs <= torch.arange(50)[:, None], theirs, -1)
        padding_last = theirs.gather(-1, (theirs % 1000).argsort())
        assert torch.equal(chosen[layer], padding_last.int())


class Squares(TorchDispatchMode):
    """Notes the tensors that have two axes about as long as the prompt."""

    found = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        self.found += sum(50 <= size <= 56 for size in getattr(result, "shape", ())[-2:]) == 2
        return result


@families
@pytest.mark.slow
@pytest.mark.newest_only
def test_nothing_is_as_large_as_tokens_by_keys(family, monkeypatch):
    monkeypatch.setattr(step, "_ROWS_AT_ONCE", 16)
    inputs, counts = prompts(50), []
    theirs = only_sparse(family)
    for model in (theirs, enable(copy.deepcopy(theirs))):
        with Squares() as squares:
            model(**inputs)
        counts.append(squares.found)
    assert counts[0] > 0 == counts[1]


@pytest.mark.parametrize(
    ("family", "fp8", "bytes_per_token"),
    [
        ("deepseek_v32", False, 2 * 2 * (576 + 128)),
        ("glm_moe_dsa", True, 4 * 656 + 2 * 132),
        ("deepseek_v4", True, (584 + 132) / 4 + 584 / 10),
        ("minimax_m3_vl_text", True, 3 * 2 * 2 * 64 + 2 * 64),
    ],
)
def test_the_cache_holds_latents_or_the_engines_fp8(family, fp8, bytes_per_token):
    cache = cache_of(ours(family, fp8=fp8).bfloat16()(**prompts(2)))
    rates = config_of(family).compress_rates if family == "deepseek_v4" else {}
    found = sum(
        tensor[0, 0, 0].nbytes / rates.get(kind, 1)
        for kind, layer in zip(config_of(family).layer_types, cache.layers, strict=True)
        for tensor in layer.tensors.values()
        if tensor.dim() > 3
    )
    assert found == pytest.approx(bytes_per_token)


@families
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("device", ["reference", EMULATED[0], *GPU], indirect=True)
@pytest.mark.slow
def test_in_bf16_on_the_kernels(device, family, fp8):
    """Every key is selected, since one swapped key would swamp the rounding that this measures."""
    if device == "emulated" and fp8 not in EMULATED_FP8.get(family, ()):
        pytest.skip("emulating is slow, and another case takes these kernels")
    inputs = prompts(10, 7, side="right")
    model = build(family, **{budget_name(family): 16}, index_block_size=64).to(torch.get_default_device())
    real = inputs["attention_mask"].bool()
    wanted, model = model(**inputs).logits[real], real_widths.in_bf16(model)
    stock_error = relative_error(model(**inputs).logits[real], wanted)
    error = relative_error(enable(model, fp8=fp8)(**inputs).logits[real], wanted)
    assert error < (2**-4 if fp8 else 1.5 * stock_error)  # e4m3 rounds a value by up to 2**-4


@families
@pytest.mark.parametrize("gpu", GPU[:1], indirect=True)
def test_at_the_real_widths_bf16_is_as_accurate_as_the_stock_models(gpu, family):
    gc.collect()
    torch.cuda.empty_cache()  # or the last family's memory counts as taken
    if torch.cuda.mem_get_info()[0] < 60 << 30:
        pytest.skip("the stock model needs 60 GiB of free GPU memory")
    found = real_widths.errors(real_widths.build(family), 6144)
    assert found["keysieve_error"] <= 1.5 * found["stock_error"]


def rescaled(family, gain):
    """The same function, with what the cache holds times `gain`."""
    model = build(family)
    for attention in [layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn")]:
        if family == "axk2":
            attention.kv_a_layernorm.weight.mul_(gain), attention.kv_b_proj.weight.div_(gain)
            continue
        attention.v_proj.weight.mul_(gain), attention.o_proj.weight.div_(gain)
        for own in (attention, *[attention.indexer] * (family == M3 and attention.indexer is not None)):
            own.k_norm.weight.add_(1).mul_(gain).sub_(1), own.q_norm.weight.add_(1).div_(gain).sub_(1)
    return model


@pytest.mark.parametrize("family", [M3, "qwen4_exp_text", "axk2"])
def test_an_fp8_cache_has_the_same_error_at_any_scale_of_its_entries(family):
    ids = prompts(26)["input_ids"]
    wanted, errors = stock(family)(ids).logits, []
    for gain in (1.0, 2.0**-10, 2.0**10):
        model = rescaled(family, gain)
        assert relative_error(model(ids).logits, wanted) < 1e-3
        first = enable(model, fp8=True)(ids[:, :1])
        rest = model(ids[:, 1:], past_key_values=cache_of(first))
        errors.append(relative_error(torch.cat([first.logits, rest.logits], 1), wanted))
    assert errors == pytest.approx([errors[0]] * 3, rel=0.05)
