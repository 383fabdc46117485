"""`replay`."""

import io
import re

import pytest
import torch

from keysieve.integrations.transformers import enable, pack_selections, pad_selections, record, replay, split_selections
from tests.integrations.transformers.models import (
    FAMILIES,
    GLM,
    HYBRID,
    M3,
    V4,
    V32,
    assert_same_gradients,
    assert_same_logits,
    budget_name,
    build,
    cache_of,
    gradients,
    labelled,
    ours,
    prompts,
)

pytestmark = pytest.mark.newest_only


def with_other_indexers(family):
    model = ours(family)
    for name, weight in model.named_parameters():
        if "indexer" in name:
            weight.data.normal_(std=0.1)
    return model


@torch.no_grad()
@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_rollout_is_replayed_whatever_the_indexers_have_become(family):
    model, inputs, file = ours(family), prompts(21, 16), io.BytesIO()
    with record(model) as selections:
        rollout = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    torch.save(selections, file)
    loaded, changed = torch.load(io.BytesIO(file.getvalue())), with_other_indexers(family)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    whole = {"input_ids": rollout.sequences, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with replay(changed, loaded), record(changed) as again:
        got = changed(**whole).logits
    assert_same_logits(got[:, -4:-1], torch.stack(rollout.logits, 1))
    assert (changed(**whole).logits - got).abs().max() > 1e-3
    for layer, chosen in selections.items():
        assert torch.equal(again[layer][:, :-1], chosen)
        assert again[layer][:, -1].min() >= 0  # the token that the rollout never ran selects for itself


@pytest.mark.parametrize("family", [GLM, V4, M3])
def test_a_checkpointed_backward_pass_replays_after_the_block_has_ended(family):
    model, changed, inputs = ours(family).train(), with_other_indexers(family).train(), labelled(19, 11)
    with record(model) as selections:
        wanted = gradients(model, model(**inputs).loss)
    changed.gradient_checkpointing_enable()
    with replay(changed, selections):
        loss = changed(**inputs).loss
    assert_same_gradients(gradients(changed, loss), wanted)


@torch.no_grad()
@pytest.mark.parametrize("family", [GLM, V4, M3])
def test_selections_of_another_k_in_any_order_and_in_chunks(family):
    """Those of a model with a larger budget. A shared layer that is left out takes the replayed ones."""
    ids, model, wide = prompts(22)["input_ids"], ours(family), build(family, **{budget_name(family): 11})
    wanted = wide(ids).logits
    with record(enable(wide)) as selections:
        wide(ids)
    given = {layer: one.flip(-1).long() for layer, one in selections.items() if family != GLM or layer in (0, 3)}
    with replay(model, given):
        first = model(ids[:, :15])
        assert_same_logits(
            torch.cat([first.logits, model(ids[:, 15:], past_key_values=cache_of(first)).logits], 1), wanted
        )


@torch.no_grad()
def test_a_record_is_packed_as_its_tokens_are():
    model, inputs = ours(V32), prompts(14, 11, side="right")
    with record(model) as selections:
        wanted = model(**inputs).logits
    real, changed = inputs["attention_mask"].bool(), with_other_indexers(V32)
    ids, positions = inputs["input_ids"][real][None], (real.cumsum(1) - 1)[real][None]
    with replay(changed, {layer: chosen[real][None] for layer, chosen in selections.items()}):
        assert_same_logits(changed(ids, position_ids=positions, use_cache=False).logits[0], wanted[real])


@torch.no_grad()
@pytest.mark.parametrize("family", [V32, V4, M3])
def test_a_record_that_has_padding_where_the_input_has_none_is_refused(family):
    model, inputs = ours(family), prompts(21, 20)
    with record(model) as selections:
        tokens = model.generate(**inputs, max_new_tokens=3)
    second = {layer: chosen[1:] for layer, chosen in selections.items()}
    with replay(model, second), pytest.raises(ValueError, match="has no key for a real token that sees some"):
        model(tokens[1:, 1:])


@torch.no_grad()
@pytest.mark.parametrize("family", FAMILIES)
def test_a_rollouts_column_is_padded_on_the_other_side_and_packed(family):
    """Each sequence's last token was never run, and selects for itself."""
    model, changed, inputs = ours(family), with_other_indexers(family), prompts(21, 16)
    with record(model) as selections:
        tokens = model.generate(**inputs, max_new_tokens=2)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
    own, ids, real = split_selections(selections, mask), tokens[mask.bool()], mask.flip(1).bool()
    padded = {"input_ids": torch.zeros_like(tokens).masked_scatter(real, ids), "attention_mask": real.long()}
    column, is_recorded = pad_selections([one.tolist() for one in own], real), real.roll(-1, 1) & real
    is_recorded[:, -1] = False
    with record(changed) as again:
        got = changed(**padded, selections=column).logits
    assert_same_logits(got[is_recorded], model(**padded).logits[is_recorded])
    assert all((one[real].flatten(1).amax(1)[[22, 40]] >= 0).all() for one in again.values())
    assert all(map(torch.equal, split_selections(column, real), own))
    if family not in HYBRID:
        packed = {"position_ids": (real.cumsum(1) - 1)[real][None], "selections": pack_selections(own)}
        assert_same_logits(changed(ids[None], **packed, use_cache=False).logits[0], got[real])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split_selections({}, torch.ones(1, 6)), "selections is empty"),
        (lambda: split_selections({0: own_tokens(4)}, torch.ones(1, 6)), "it takes attention_mask's [1, 6]"),
        (lambda: pad_selections(own_tokens(4)[..., None], torch.ones(1, 6)), "selections for [4] tokens"),
        (lambda: pack_selections([torch.zeros(3, 2, 4).int(), torch.zeros(3, 1, 4).int()]), "of one model"),
        (lambda: pack_selections([torch.zeros(3, 2, 4)]), "has dtype float32"),
        (lambda: ours(V32)(**prompts(6), selections=own_tokens()[:, :, None]), "tokens, 2 layers, ..., k]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_column_that_does_not_fit_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call()


def own_tokens(tokens=6, k=1):
    return torch.arange(tokens).view(1, -1, 1).expand(-1, -1, k)


@pytest.mark.parametrize(
    ("selections", "message"),
    [
        ([own_tokens()], "selections is a list"),
        ({7: own_tokens()}, "selections has layers [7]; it takes those that attend to a selection, [0, 1]"),
        ({0: None}, "selections[0] is a NoneType"),
        ({0: own_tokens().float()}, "selections[0] has dtype float32"),
        ({0: own_tokens()[0]}, "selections[0] has shape [6, 1]"),
        ({1: own_tokens(4)}, "selections[1] has 4 tokens; it takes the call's 6, or one fewer"),
        ({1: own_tokens() + 1}, "selections[1] names a key that its token does not see"),
        ({1: own_tokens(k=2)}, "selections[1] names a key twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_come_before_the_cache_is_written(selections, message):
    model, ids = ours(V32), prompts(6)["input_ids"]
    cache = cache_of(model(ids[:, :2]))
    with pytest.raises((TypeError, ValueError), match=re.escape(message)), replay(model, selections):
        model(ids[:, 2:], past_key_values=cache)
    assert_same_logits(model(ids[:, 2:], past_key_values=cache).logits, model(ids).logits[:, 2:])


def test_the_warm_up_and_a_second_replay_are_refused():
    model = ours(V32, indexer_loss="warm-up").train()
    with replay(model, {0: own_tokens()}):
        with pytest.raises(ValueError, match="it attends to all keys"):
            model(**prompts(6))
        with pytest.raises(ValueError, match="replaying already"), replay(model, {}):
            pass
