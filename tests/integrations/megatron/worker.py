"""What the tests run in each rank. Megatron's unfused path is the oracle."""

import argparse
import logging
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from keysieve.integrations.megatron import hooks
from tests.helpers import relative_error
from tests.integrations.megatron.ranks import calls_of, parallel, start

SHARED = {"dsa_indexer_topk_freq": 2}  # the second layer takes the first one's selection, through the three other hooks
# A config's changes, and the lines of the batch or else None for a pack.
CASES = {
    "two lines": ({}, 2),
    "packed": ({"calculate_per_token_loss": True}, None),
    "the loss over all keys": ({"dsa_indexer_use_sparse_loss": False}, 2),
    "the same, packed": ({"dsa_indexer_use_sparse_loss": False}, None),
    "shared": (SHARED, None),
    "shared, without a loss": (SHARED | {"dsa_indexer_loss_coeff": 0.0}, 2),
    "no ReLU and no RoPE": ({"dsa_indexer_scoring_relu": False, "qk_pos_emb_head_dim": 0}, 1),
}
TINY = 64, {"dsa_indexer_n_heads": 32, "dsa_indexer_topk": 8}
TINY[1].update(dsa_indexer_weights_proj_output_dtype="fp32", dsa_indexer_weights_proj_use_quantization=False)
REAL = 1024, {"hidden_size": 512, "num_attention_heads": 64, "dsa_indexer_n_heads": 64, "dsa_indexer_topk": 256}
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}  # in bf16 both sides round, at every projection
POOLED = {"dsa_indexer_kpool": 4, "dsa_indexer_loss_coeff": 0.0, "qk_pos_emb_head_dim": 0}


def packing(tokens, device):
    """One sequence is empty, each is padded, and so is the pack."""
    from megatron.core.packed_seq_params import PackedSeqParams

    padded = torch.tensor([0, 5, 5, 6, 15], dtype=torch.int32, device=device) * (tokens // 16)
    real = padded - torch.tensor([0, 1, 1, 2, 5], dtype=torch.int32, device=device)
    longest = int(padded.diff().max())
    return PackedSeqParams("thd", real, real, padded, padded, longest, longest)


def layers_of(config, device):
    from megatron.core.transformer.spec_utils import build_module

    from examples.megatron_training import attention_spec

    torch.manual_seed(0)
    options = {"config": config, "cp_comm_type": "allgather"}
    layers = [build_module(attention_spec(config), layer_number=n, **options) for n in (1, 2)]
    return torch.nn.ModuleList(layers).to(device, config.params_dtype)


def step(layers, hidden, pack):
    """Both layers take the same input, so that neither selects from the other's rounding."""
    from megatron.core.transformer.experimental_attention_variant.dsa import DSAIndexerLossLoggingHelper as Tracker

    Tracker.tracker.clear()
    layers.zero_grad()
    hidden = hidden.detach().requires_grad_()
    out = torch.stack([layer(hidden, None, packed_seq_params=pack)[0] for layer in layers])
    out.backward(hidden.detach().flip(2).expand_as(out) / out[0, ..., 0].numel())
    found = {name: one.grad for name, one in layers.named_parameters() if one.requires_grad}
    for name in [
        name for name in found if name.endswith("k_norm.bias")
    ]:  # without a ReLU, its own is 0 but for rounding
        found[name] = torch.cat([found[name], found[name.replace("bias", "weight")]])
    return found | {
        "out": out.detach(),
        "input": hidden.grad,
        **({"loss": Tracker.tracker["values"]} if Tracker.tracker else {}),
    }


def assert_as_unfused(changes, lines, device, sizes):
    from megatron.core.transformer.experimental_attention_variant import dsa

    from examples.megatron_training import config_of

    dtype, (tokens, own) = (torch.float32, TINY) if device == "cpu" else (torch.bfloat16, REAL)
    own = own | {
        "cp_comm_type": "allgather",
        "params_dtype": dtype,
        "use_cpu_initialization": device == "cpu",
        "init_method_std": 0.05,
    }
    config = config_of(**own | sizes | changes, sequence_parallel="tensor_model_parallel_size" in sizes)
    layers, pack = layers_of(config, device), None if lines else packing(tokens, device)
    torch.manual_seed(dist.get_rank())
    hidden = torch.randn(tokens // dist.get_world_size(), lines or 1, config.hidden_size, dtype=dtype, device=device)
    if pack is not None:
        pack.real_token_mask_q = torch.arange(tokens // config.context_parallel_size, device=device) % 7 > 0

    with calls_of(dsa, "_unfused_absorbed_dsa_fn") as theirs, calls_of(hooks, "_attend") as ours:
        with calls_of(dsa, "_compute_index_scores") as scored:
            got = step(layers, hidden, pack)
        assert (len(ours), len(theirs), len(scored)) == (2, 0, 0)
        config.dsa_kernel_backend = "none"
        wanted = step(layers, hidden, pack)
    for mine, other in zip(ours, theirs, strict=True):
        assert_same_sets(mine.args[2], other.args[2], 0 if device == "cpu" else 1e-4)
    assert got.keys() == wanted.keys()
    errors = {name: relative_error(got[name], wanted[name]) for name in wanted if wanted[name].any()}
    assert max(errors.values()) < TOLERANCES[dtype], errors
    return max(errors.values())


def assert_same_sets(ours, theirs, share):
    """Keys whose scores tie, as where every head's ReLU is 0, or differ in their last bits, may swap."""
    keys = int(max(ours.max(), theirs.max())) + 2
    masks = [one.new_zeros(*one.shape[:2], keys).scatter_(2, one.long() + 1, 1)[..., 1:] for one in (ours, theirs)]
    assert torch.equal(*(mask.sum(2) for mask in masks))
    assert (masks[0] > masks[1]).sum() <= share * masks[0].sum()


def compare(store, rank, ranks, device, names, *kinds):
    """The worst error of each case under each kind of parallelism."""
    start(store, rank, ranks, device)
    found = {}
    for sizes in kinds:
        with parallel(**sizes):
            found |= {(*sizes, name): assert_as_unfused(*CASES[name], device, sizes) for name in names}
    return found


def one_rank(store, device):
    start(store, 0, 1, device)
    with parallel():
        found = {name: assert_as_unfused(*case, device, {}) for name, case in (CASES | {"pooled": (POOLED, 1)}).items()}
        for check in (fallbacks, configs, the_example):
            check(device)
    return found


def fallbacks(device):
    """Latents of another width, and a release that passes one more argument."""
    from megatron.core.transformer.experimental_attention_variant import dsa

    from examples.megatron_training import config_of

    config = config_of(kv_lora_rank=32, use_cpu_initialization=device == "cpu")
    layers, hidden = layers_of(config, device), torch.randn(48, 1, 128, device=device).bfloat16()
    with (
        calls_of(logging.getLogger("keysieve"), "warning") as logged,
        calls_of(dsa, "_unfused_absorbed_dsa_fn") as theirs,
    ):
        got = step(layers, hidden, None)
        assert hooks.run_fused_absorbed_sparse_attention(*[None] * 6, sinks=None) is None
    config.dsa_kernel_backend = "none"
    assert all(torch.equal(one, got[name]) for name, one in step(layers, hidden, None).items())
    said = [call.args[0] % call.args[1:] for call in logged]
    assert len(theirs) == 2
    assert len(said) == len(set(said)) == 4
    assert "keysieve leaves attention to Megatron: keys have 1 heads, and values 32 dims" in said[2]
    assert "unexpected keyword argument 'sinks'" in said[3]


def configs(_):
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig, transformer_config

    from examples.megatron_training import SMALL, config_of

    with pytest.raises(ValueError, match="must be one of"):
        config_of(dsa_kernel_backend="other")
    v4 = {
        "experimental_attention_variant": "dsv4_hybrid",
        "csa_compress_ratios": [0, 0],
        "dsa_kernel_backend": "keysieve",
    }
    refuse = mock.Mock(side_effect=LookupError)
    with (
        mock.patch.object(transformer_config, "_validate_dsa_kernel_backend_dependencies", refuse),
        pytest.raises(LookupError),
    ):
        MLATransformerConfig(**SMALL | v4)
    refuse.assert_called_once_with("cudnn")

    utilities = runpy.run_path(str(Path(transformer_config.__file__).parents[2] / "training" / "argument_utils.py"))
    parser, others = argparse.ArgumentParser(), TransformerConfig.__dataclass_fields__.keys() - {"dsa_kernel_backend"}
    utilities["ArgumentGroupFactory"](TransformerConfig, exclude=others).build_group(parser)
    assert parser.parse_args(["--dsa-kernel-backend", "keysieve"]).dsa_kernel_backend == "keysieve"


def the_example(device):
    from examples import megatron_training as example

    if device == "cpu":
        with mock.patch.object(example, "TOKENS", 40):
            losses = example.train(2, use_cpu_initialization=True, num_layers=1)
        assert all(0 < one < 10 for pair in losses for one in pair)
    else:
        losses = example.train(recompute_granularity="selective", recompute_modules=["mla_up_proj", "core_attn"])
        assert losses[-1][0] < losses[0][0] / 2
