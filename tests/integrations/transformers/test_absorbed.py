"""A quantised `kv_b_proj`, which is known only by what it does to probes."""

import copy

import pytest
import torch

from keysieve import Unsupported
from keysieve.integrations.transformers import enable
from tests.helpers import FP8, relative_error
from tests.integrations.transformers.models import V32, assert_same_logits, build, cache_of, prompts

pytestmark = pytest.mark.usefixtures("no_gradients")
IDS = prompts(8, 8)["input_ids"]  # every key is selected, so rounding changes no selection


class Fp8Linear(torch.nn.Module):
    """Computes what transformers' `FP8Linear` does, whose kernels need a GPU. With `largest`, it is the static one."""

    rows = 0

    def __init__(self, linear, largest=None):
        super().__init__()
        self.register_buffer("scale", linear.weight.abs().max() / 448)
        self.weight = torch.nn.Parameter((linear.weight / self.scale).to(FP8), requires_grad=False)
        self.bias, self.largest = linear.bias, largest

    def forward(self, x):
        Fp8Linear.rows += x.numel() // x.shape[-1]
        scale = (self.largest or x.abs().amax(-1, keepdim=True).clamp(min=1e-12)) / 448
        x = (x / scale).clamp(-448, 448).to(FP8).to(x.dtype) * scale
        return torch.nn.functional.linear(x, self.weight.to(x.dtype) * self.scale, self.bias)


def quantised(model, largest=None):
    model = copy.deepcopy(model)
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj = Fp8Linear(layer.self_attn.kv_b_proj, largest)
    return model


def with_latents_up_to(largest, bias=False):
    """The same function, but for any bias."""
    model = build(V32)
    for layer in model.model.layers:
        attention, factor = layer.self_attn, largest / 5
        attention.kv_a_layernorm.weight.mul_(factor), attention.kv_b_proj.weight.div_(factor)
        if bias:
            attention.kv_b_proj.bias = torch.nn.Parameter(torch.randn(attention.kv_b_proj.out_features))
    return model


# Under 0.2187 the probes' own size is half way between two e4m3 values.
@pytest.mark.parametrize(("largest", "bias"), [(0.25, False), (0.2187, False), (0.25, True), (3000.0, False)])
def test_a_static_quantiser_is_probed_within_its_range(largest, bias):
    exact = with_latents_up_to(largest, bias)
    model, wanted = quantised(exact, largest), exact(IDS).logits
    theirs = relative_error(model(IDS).logits, wanted)
    assert relative_error(enable(model)(IDS).logits, wanted) < theirs < 0.1


def test_a_quantiser_that_saturates_on_the_usual_latent_is_refused():
    with pytest.raises(Unsupported, match="layer 0's kv_b_proj is not one affine map"):
        enable(quantised(build(V32), 0.25))(IDS)


def test_it_is_probed_once_until_its_weights_change():
    model = enable(quantised(build(V32)))
    cache, projection = cache_of(model(IDS)), model.model.layers[1].self_attn.kv_b_proj
    before = Fp8Linear.rows
    model.generate(IDS, max_new_tokens=3)
    assert Fp8Linear.rows == before

    def anew(*arguments, **keywords):
        return copy.deepcopy(model)(*arguments, **keywords).logits

    projection.scale.mul_(2)
    wanted = anew(IDS[:, :1], past_key_values=copy.deepcopy(cache))
    assert_same_logits(model(IDS[:, :1], past_key_values=cache).logits, wanted)
    codes = projection.weight.data.view(torch.uint8)
    codes.copy_(codes.flip(0))  # as a fused optimiser does, this leaves the version as it was
    assert_same_logits(model(IDS).logits, anew(IDS))


def test_a_decode_step_reads_nothing_on_the_host_for_it(monkeypatch):
    def reads(model):
        cache, count = cache_of(model(IDS)), []
        with monkeypatch.context() as patch:
            for name in ("__bool__", "__float__", "item"):
                read = getattr(torch.Tensor, name)
                patch.setattr(torch.Tensor, name, lambda one, read=read: count.append(1) or read(one))
            model(IDS[:, :1], past_key_values=cache)
        return len(count)

    assert reads(enable(quantised(build(V32)))) == reads(enable(build(V32)))


def test_a_hook_may_change_its_mind_between_prompts():
    model, factor = build(V32), [2.0]
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, inputs, out: factor[0] * out)
    enabled = enable(copy.deepcopy(model))
    for factor[0] in (2.0, 0.0, 0.5):
        assert_same_logits(enabled(IDS).logits, model(IDS).logits)
