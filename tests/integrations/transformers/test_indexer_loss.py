"""The indexers' loss in the enabled models."""

import copy
import io

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.overrides import TorchFunctionMode

from keysieve import Unsupported
from keysieve.integrations.transformers import disable, enable, indexer_losses
from tests.integrations.transformers.models import (
    HYBRID,
    M3,
    ORIGINAL,
    V32,
    assert_same_gradients,
    assert_same_logits,
    budget_name,
    build,
    gradients,
    labelled,
    ours,
)

peft = pytest.importorskip("peft")
INPUTS = labelled(24, 24)


class StockScores(TorchFunctionMode):
    """Notes what a stock indexer ranks: the input of its top-k, or for MiniMax-M3 of its blocks' maxima."""

    def __init__(self, model, family):
        super().__init__()
        self.by_layer, self.inside, self.names = {}, None, ("amax",) if family == M3 else ("topk", "sort")
        for name, module in model.named_modules():
            if name.endswith("indexer"):
                layer = int(name.split(".")[2])
                module.register_forward_pre_hook(lambda *_, layer=layer: setattr(self, "inside", layer))

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if self.inside is not None and function.__name__ in self.names and arguments[0].is_floating_point():
            self.by_layer[self.inside], self.inside = arguments[0].clone(), None
        return function(*arguments, **keywords or {})


@torch.no_grad()
def stock_losses(model, family):
    """From the stock model's own attention weights and index scores."""
    model.set_attn_implementation("eager")
    with StockScores(model, family) as scores:
        output = model(INPUTS["input_ids"], output_attentions=True)
    losses = {}
    for layer, ranked in scores.by_layer.items():
        ranked = ranked.flatten(-2) / model.config.index_head_dim**0.5 if family == M3 else ranked[:, None]
        weights = output.attentions[layer][..., -ranked.shape[3] :]  # DeepSeek-V4's entries follow its window
        target = weights.unflatten(1, (ranked.shape[1], -1)).sum(2).double()
        student = ranked.double().masked_fill(target == 0, -torch.inf).log_softmax(3)
        target /= target.sum(3, keepdim=True)
        losses[layer] = (target * (target.log() - student)).nansum(3).mean().float()
    return losses, output.logits


@pytest.mark.parametrize("stage", ["sparse", "warm-up"])
@pytest.mark.parametrize("family", [*ORIGINAL, "hy_v4", "axk2"])
def test_it_follows_from_the_stock_weights_and_scores(family, stage):
    """The stock model is dense where its budget takes every key."""
    wanted, logits = stock_losses(build(family, **{budget_name(family): 24} if stage == "warm-up" else {}), family)
    model = ours(family, indexer_loss=stage).train()
    assert_same_logits(model(INPUTS["input_ids"]).logits, logits)
    assert min(wanted.values()) > 1e-3
    torch.testing.assert_close(indexer_losses(model), wanted, rtol=1e-4, atol=0)


@pytest.mark.parametrize("family", ORIGINAL)
@pytest.mark.newest_only
def test_it_teaches_all_of_the_indexers_and_nothing_else(family):
    model, inputs = ours(family, indexer_loss="sparse").train(), labelled(18, 9, side="left")

    def loss():
        model(**inputs)
        return sum(indexer_losses(model).values())

    found = gradients(model, loss())
    assert found.keys() == {name for name, _ in model.named_parameters() if "indexer" in name}
    # A short step along the gradient changes the loss as that predicts. The warm-up's selects nothing, so it is smooth.
    enable(model, indexer_loss="warm-up")
    found, sides = gradients(model, loss()), []
    size = torch.cat([one.flatten() for one in found.values()]).norm()
    for step in (1e-3, -2e-3):
        for name, one in found.items():
            model.get_parameter(name).data += step * one / size
        sides.append(loss().item())
    assert (sides[0] - sides[1]) / 2e-3 == pytest.approx(size.item(), rel=0.01)


@pytest.mark.newest_only
def test_it_joins_the_models_loss_under_peft_and_checkpointing():
    options = peft.LoraConfig(target_modules=["kv_b_proj"], modules_to_save=["indexer"], init_lora_weights=False)
    model = enable(peft.get_peft_model(build(V32), options), indexer_loss="sparse", indexer_weight=0.5).train()
    loss = model(**INPUTS).loss
    own, wanted = sum(indexer_losses(model).values()), gradients(model, loss)
    assert any("indexer" in name for name in wanted)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_gradients(gradients(model, model(**INPUTS).loss), wanted)
    plain = model.eval()(**INPUTS).loss
    torch.testing.assert_close(loss, plain + 0.5 * own)
    torch.testing.assert_close(disable(model).train()(**INPUTS).loss, plain)


@pytest.mark.parametrize("trains", ["everything", "a LoRA", "the indexers"])
@pytest.mark.newest_only
def test_under_fsdp(one_rank, trains):
    model, inputs, mesh = build(V32), labelled(12), init_device_mesh("cpu", (1,))
    if trains == "a LoRA":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["kv_b_proj", "wk"], init_lora_weights=False))
    for name, weight in model.named_parameters() if trains == "the indexers" else ():
        weight.requires_grad_("indexer" in name)
    wanted = gradients(model, enable(model, indexer_loss="sparse").train()(**inputs).loss)
    for layer in [one for one in model.modules() if type(one).__name__.endswith("DecoderLayer")]:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    got = gradients(model, fully_shard(model, mesh=mesh)(**inputs).loss)
    assert_same_gradients({name: one.full_tensor() for name, one in got.items()}, wanted)


def of_indexers(model, loss):
    return {name: one for name, one in gradients(model, loss).items() if "indexer" in name}


OWN_LOSSES = {
    "past the labels": lambda model: model(**INPUTS).logits.sum(),
    "after logging": lambda model: (model(INPUTS["input_ids"]).logits.sum(), indexer_losses(model))[0],
    "added": lambda model: model(INPUTS["input_ids"]).logits.sum() + 0.5 * sum(indexer_losses(model).values()),
    "of hidden states": lambda model: model(**INPUTS, output_hidden_states=True).hidden_states[1].sum(),
    "of the bare decoder": lambda model: model.model(INPUTS["input_ids"], return_dict=False)[0].sum(),
}


@pytest.mark.parametrize("frozen", [False, True])
def test_any_loss_of_the_outputs_teaches_the_indexers_once(frozen):
    model = ours(V32, indexer_loss="sparse", indexer_weight=0.5).train()
    for name, weight in model.named_parameters():
        weight.requires_grad_("indexer" in name or not frozen)
    wanted = of_indexers(model, model(**INPUTS).loss)
    for loss in OWN_LOSSES.values():
        assert_same_gradients(of_indexers(model, loss(model)), wanted)


def test_two_calls_before_one_backward_pass_both_teach():
    model, both = ours(V32, indexer_loss="sparse").train(), INPUTS["input_ids"].split(1)
    first, second = (of_indexers(model, model(ids, labels=ids).loss) for ids in both)
    got = of_indexers(model, model(both[0]).logits.sum() - model(both[1]).logits.sum())
    assert_same_gradients(got, {name: one + second[name] for name, one in first.items()})


@pytest.mark.parametrize("packs", [False, True])
def test_a_loop_that_counts_its_labels_takes_the_same_step_however_it_splits_a_batch(packs):
    model, ids = ours(V32, indexer_loss="sparse").train(), INPUTS["input_ids"]
    labels = ids.masked_fill(torch.arange(24) < torch.tensor([[4], [16]]), -100)
    apart = sum(model(ids[[n]], labels=labels[[n]], num_items_in_batch=28).loss for n in range(2))
    inputs = {"input_ids": ids, "labels": labels, "position_ids": torch.arange(24).repeat(2, 1)}
    inputs = {name: one.view(1, -1) if packs else one for name, one in inputs.items()}
    assert_same_gradients(gradients(model, model(**inputs, num_items_in_batch=28).loss), gradients(model, apart))


def test_a_backward_pass_that_cannot_teach_them_raises():
    model, inner = ours(V32, indexer_loss="sparse"), []
    with pytest.raises(RuntimeError, match="was asked for, but the model is in eval mode"):
        model(**INPUTS).loss.backward()
    with model.model.layers[0].register_forward_hook(lambda *given: inner.append(given[2])):
        model.train()(**INPUTS), indexer_losses(model)
    with pytest.raises(RuntimeError, match="was asked for, but is not in this loss"):
        inner[0].sum().backward()
    model(**INPUTS).logits.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="an earlier backward pass taught the indexers"):
        indexer_losses(model)[0].backward()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_b_proj"]))
    with pytest.raises(RuntimeError, match="was asked for, but every indexer is frozen"):
        model(**INPUTS).loss.backward()


def test_in_fp16_only_a_loss_that_has_them_knows_their_scale():
    model = enable(build(M3).half(), indexer_loss="sparse").train()
    assert of_indexers(model, model(**labelled(6)).loss)
    with pytest.raises(RuntimeError, match="in fp16 it needs the loss' scale"):
        model(**labelled(6)).logits.sum().backward()


@pytest.mark.newest_only
def test_reentrant_checkpointing_is_refused():
    model = ours(V32, indexer_loss="sparse").train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(Unsupported, match="takes use_reentrant=False"):
        model(**INPUTS)


def test_a_model_is_copied_and_saved_after_a_step():
    model, file, inputs = enable(build(V32), indexer_loss="sparse").train(), io.BytesIO(), labelled(9)
    loss = model(**inputs).loss
    torch.save(model, file)
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        with pytest.raises(ValueError, match="latest call had no indexer's loss"):
            indexer_losses(twin)
        assert twin(**inputs).loss == loss


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        *((family, {}, "none is published for pooled index keys") for family in HYBRID),
        (V32, {"fp8": True}, "fp8 is set"),
        (V32, {"indexer_loss": True}, "indexer_loss is True; it takes None, 'sparse' or 'warm-up'"),
        (V32, {"indexer_weight": float("nan")}, "indexer_weight is nan"),
    ],
)
def test_enable_refuses(family, options, message):
    with pytest.raises(ValueError, match=message):
        ours(family, **{"indexer_loss": "sparse"} | options)
