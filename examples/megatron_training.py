"""Trains a small model with DeepSeek's sparse attention in Megatron-Core, on keysieve. It needs a GPU.

torchrun --nproc-per-node 1 examples/megatron_training.py
"""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.experimental_attention_variant_module_specs import get_dsa_module_spec_for_backend
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.experimental_attention_variant.dsa import DSAIndexerLossLoggingHelper as Tracker

from keysieve.integrations import megatron

VOCABULARY, TOKENS = 64, 256
SMALL = {"num_layers": 2, "hidden_size": 128, "num_attention_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 512}
SMALL |= {"dsa_indexer_n_heads": 4, "dsa_indexer_head_dim": 128, "dsa_indexer_topk": 32}
SMALL |= {"dsa_indexer_loss_coeff": 1.0, "dsa_indexer_use_sparse_loss": True, "dsa_indexer_rotate_activation": False}
SMALL |= {"add_bias_linear": False, "qk_layernorm": True, "hidden_dropout": 0.0, "params_dtype": torch.bfloat16}


def config_of(**changes) -> MLATransformerConfig:
    megatron.enable()
    return MLATransformerConfig(
        experimental_attention_variant="dsa", **SMALL | {"dsa_kernel_backend": "keysieve"} | changes
    )


class Duplicated(torch.nn.Linear):
    """The indexer's projections. With Transformer Engine, Megatron has a class of its own for them."""

    def __init__(self, inputs, outputs, *, config, **_):
        super().__init__(inputs, outputs, bias=False, dtype=config.params_dtype)

    def forward(self, x):
        return super().forward(x), None


class WithoutTransformerEngine(LocalSpecProvider):
    def linear(self):
        return Duplicated


def attention_spec(config):
    spec = get_dsa_module_spec_for_backend(config, WithoutTransformerEngine())
    spec.submodules.linear_q_down_proj = spec.submodules.linear_kv_down_proj = tensor_parallel.ColumnParallelLinear
    return spec


def train(steps: int = 100, **changes) -> list[tuple[float, float]]:
    """Each step's loss, and the indexers'. A sequence counts up in steps of 1 to 4, and attention shows which."""
    config, layer, device = config_of(**changes), get_gpt_layer_local_spec(), torch.cuda.current_device()
    layer.submodules.self_attention = attention_spec(config)
    model = GPTModel(config, layer, VOCABULARY, TOKENS, position_embedding_type="none").to(device, config.params_dtype)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-3), []
    for step in range(steps):
        start, stride = torch.randint(VOCABULARY, (4, 1)), torch.arange(1, 5)[:, None]
        text = ((start + stride * torch.arange(TOKENS + 1)) % VOCABULARY).to(device)
        loss = model(text[:, :-1], None, None, labels=text[:, 1:].clone()).mean()
        loss.backward()  # the indexers' loss rides on attention's output
        optimizer.step()
        optimizer.zero_grad()
        losses.append((loss.item(), Tracker.tracker["values"].mean().item()))
        Tracker.clean_loss_in_tracker()
        if step % 10 == 0:
            print(f"step {step}: loss {losses[-1][0]:.3f}, indexers' loss {losses[-1][1]:.3f}")
    return losses


if __name__ == "__main__":
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    train()
    torch.distributed.destroy_process_group()
