"""Taking tokens back, where a layer keeps only its last few."""

import pytest
import torch
import transformers

from tests.integrations.transformers.models import HYBRID, V4, assert_same_logits, cache_of, ours, prompts, stock
from tests.integrations.transformers.test_static import static_cache

pytestmark = pytest.mark.usefixtures("no_gradients")
IDS = prompts(50)["input_ids"]


@pytest.mark.skipif(not hasattr(transformers.cache_utils, "DynamicCompressedLayer"), reason="stock cannot either")
@pytest.mark.parametrize("family", [V4, *HYBRID])
def test_prompt_lookup_gives_greedys_tokens(family):
    greedy = stock(family).generate(IDS[:, :12], max_new_tokens=6)
    prompt = torch.cat([greedy, IDS[:, 12:21], greedy[:, :12]], 1)  # so that there are drafts to reject
    wanted = stock(family).generate(prompt, max_new_tokens=12)
    assert torch.equal(ours(family).generate(prompt, max_new_tokens=12, prompt_lookup_num_tokens=3), wanted)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_cropped_cache_goes_on_as_if_it_had_never_had_those_tokens(kind):
    """One sequence has padding among them."""
    model, inputs = ours(V4), prompts(31, 31)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    mask[1, 17:20] = 0
    cache = static_cache(model) if kind == "static" else transformers.DynamicCache()
    model(ids[:, :22].flip(0).where(torch.arange(22) >= 19, ids[:, :22]), mask[:, :22], past_key_values=cache)
    model(ids[:, :1], mask[:, :23], past_key_values=cache)
    cache.crop(-1), cache.crop(0), cache.crop(-3)
    got = model(ids[:, 19:], mask, past_key_values=cache).logits
    assert_same_logits(got[:, 1:], model(ids, mask).logits[:, 20:])


def test_it_goes_further_back_only_while_the_past_is_recorded():
    model, wanted = ours(V4), stock(V4)(IDS).logits
    cache = cache_of(model(IDS[:, :45]))
    with pytest.raises(ValueError, match="crop would remove 33 tokens, but the cache can undo 32"):
        cache.crop(-33)
    cache.crop(-32), cache.activate_past_recording()
    for part in IDS[:, :40].split(20, 1):
        model(part, past_key_values=cache)
    cache.crop(-39 - 1)
    assert_same_logits(model(IDS[:, 13:], past_key_values=cache).logits, wanted[:, 13:])
    cache.crop(0)
    assert cache.layers[0].tensors["window"].shape[1] == model.config.sliding_window - 1 + 32
