"""Small, randomly initialised models of each family, built from transformers' own configuration classes."""

import copy
import functools

import torch
import transformers

from benchmarks.models import with_head
from keysieve.integrations.transformers import enable, trial

VOCABULARY, FAMILIES = trial.COMMON["vocab_size"], trial.SMALL
ORIGINAL = tuple(FAMILIES)[:4]  # enough for what does not depend on the family
V32, GLM, V4, M3 = ORIGINAL
HYBRID = ("glm5_next_text", "qwen4_exp_text")  # some layers have linear attention, and the others pool their index keys
# The stock V4 and M3 cut their blocks from the padded row, at least in some releases.
LEFT_PADDING = ("deepseek_v32", "glm_moe_dsa", "hy_v4", "axk2", *HYBRID)


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(trial.COMMON | FAMILIES[family] | changes))


def randomised(model):
    trial.randomise(model)
    return model.eval()


def budget_name(family):
    return {"minimax_m3_vl_text": "index_topk_blocks", "qwen4_exp_text": "indexer_budget"}.get(family, "index_topk")


def build(family, **changes):
    torch.manual_seed(0)
    with torch.device("cpu"):
        return randomised(with_head(config_of(family, **changes)))


stock = functools.cache(build)  # shared, so never changed


def ours(family, **options):
    return enable(copy.deepcopy(stock(family)), **options)


def prompts(*lengths, side="left"):
    """Random tokens, padded to one length, as a model's keyword arguments."""
    generator, column = torch.Generator().manual_seed(1), torch.arange(max(lengths), device="cpu")
    mask = column < torch.tensor(lengths, device="cpu")[:, None]
    mask = mask.flip(1) if side == "left" else mask
    tokens = torch.randint(2, VOCABULARY, mask.shape, generator=generator, device="cpu")
    device = torch.get_default_device()
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.long().to(device)}


def each_alone(inputs):
    return [ids[mask.bool()][None] for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def assert_same_logits(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4)


def labelled(*lengths, side="right"):
    """`prompts` with labels, none of which is padding or follows it."""
    inputs = prompts(*lengths, side=side)
    counts = inputs["attention_mask"].bool() & inputs["attention_mask"].roll(1, 1).bool()
    return inputs | {"labels": inputs["input_ids"].masked_fill(~counts, -100)}


def gradients(model, loss):
    """Of every parameter that gets one. The model keeps none."""
    loss.backward()
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return found


def assert_same_gradients(got, wanted, tolerance=1e-4):
    """Each is judged by its own size, unless that is only the rounding of one that should be zero."""
    assert got.keys() == wanted.keys()
    largest = max(one.norm() for one in wanted.values())
    for name, one in wanted.items():
        assert (got[name] - one).norm() <= tolerance * max(one.norm(), 1e-3 * largest), name
