"""`generate` against the stock model's."""

import copy

import pytest
import torch

from keysieve.integrations.transformers import record
from tests.integrations.transformers.models import (
    FAMILIES,
    HYBRID,
    LEFT_PADDING,
    ORIGINAL,
    cache_of,
    each_alone,
    ours,
    prompts,
    stock,
)

families = pytest.mark.parametrize("family", FAMILIES)
original = pytest.mark.parametrize("family", ORIGINAL)
pytestmark = pytest.mark.usefixtures("no_gradients")


def generate(model, inputs, tokens=16, **options):
    torch.manual_seed(3)
    return model.generate(**inputs, max_new_tokens=tokens, **options)


@families
@pytest.mark.oldest_on("deepseek_v4", "qwen")
def test_greedy_from_a_single_prompt(family):
    assert torch.equal(generate(ours(family), prompts(55)), generate(stock(family), prompts(55)))


@pytest.mark.parametrize(("family", "chunk"), [(ORIGINAL[0], None), *((family, 7) for family in FAMILIES)])
@pytest.mark.slow
@pytest.mark.oldest_on("deepseek_v4", "qwen")
def test_greedy_from_a_padded_batch(family, chunk):
    inputs = prompts(33, 5, 26)
    got = generate(ours(family), inputs, prefill_chunk_size=chunk)
    for row, ids in enumerate(each_alone(inputs)):
        assert torch.equal(got[row, -16:], generate(stock(family), {"input_ids": ids})[0, -16:])
    assert family not in LEFT_PADDING or torch.equal(got, generate(stock(family), inputs))


@pytest.mark.parametrize(
    ("family", "options"),
    [(family, {"do_sample": True}) for family in ORIGINAL] + [(one, {"num_beams": 3}) for one in ORIGINAL + HYBRID],
    ids=str,
)
@pytest.mark.slow
@pytest.mark.oldest_on("deepseek_v4", "qwen")
def test_sampled_and_beam_generation(family, options):
    """The stock model runs without its cache, parts of which some releases forget to reorder."""
    inputs, options = prompts(22, 22), options | {"tokens": 10, "num_return_sequences": 2}
    got, wanted = generate(ours(family), inputs, **options), generate(stock(family), inputs, use_cache=False, **options)
    assert torch.equal(got, wanted)


@original
def test_a_second_turn_on_a_kept_cache(family):
    model, first, more = ours(family), prompts(20, 13), prompts(4, 9)
    with torch.inference_mode():
        turn = generate(model, first, 5, return_dict_in_generate=True)
    inputs = {
        "input_ids": torch.cat([turn.sequences, more["input_ids"]], 1),
        "attention_mask": torch.cat([first["attention_mask"], torch.ones(2, 5).long(), more["attention_mask"]], 1),
    }
    got = generate(model, inputs, 8, past_key_values=cache_of(turn))
    for row, ids in enumerate(each_alone(inputs)):
        assert torch.equal(got[row, -8:], generate(stock(family), {"input_ids": ids}, 8)[0, -8:])


@original
def test_a_copied_prefix_serves_several_continuations(family):
    model, inputs = ours(family), prompts(25, 25)
    inputs["input_ids"][1, :18] = inputs["input_ids"][0, :18]
    prefix = cache_of(model(inputs["input_ids"][:1, :18]))
    both = copy.deepcopy(prefix)
    both.batch_repeat_interleave(2)
    assert torch.equal(generate(model, inputs, 4, past_key_values=both), generate(stock(family), inputs, 4))
    assert prefix.get_seq_length() == 18
    both.reset()
    assert torch.equal(generate(model, prompts(9), 4, past_key_values=both), generate(stock(family), prompts(9), 4))


@pytest.mark.parametrize("family", ["glm_moe_dsa", "minimax_m3_vl_text"])
def test_rejected_drafts_leave_the_cache_and_the_record(family):
    model, inputs = ours(family), prompts(30)
    with record(model) as chosen:
        got = generate(model, inputs, assistant_model=ours("deepseek_v32"))
    assert torch.equal(got, generate(stock(family), inputs))
    with record(model) as again:
        model(got[:, :-1])
    assert all(torch.equal(chosen[layer][:, :45], again[layer]) for layer in again)


@original
def test_a_record_joins_the_steps_and_starts_again_with_a_new_prompt(family):
    model = ours(family)
    with record(model) as chosen:
        model(**prompts(40))
        got = generate(model, prompts(20, 20), 6)
    with record(model) as at_once:
        model(got[:, :-1])
    model(**prompts(3))
    assert len(chosen) == len(at_once) > 0
    for layer, wanted in at_once.items():
        assert wanted.shape[:2] == (2, 25)
        assert torch.equal(chosen[layer], wanted)
