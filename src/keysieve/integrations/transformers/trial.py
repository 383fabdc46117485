"""Comparing a small random model with the stock one, under a release of transformers that the tests have not seen."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

COMMON: dict[str, Any] = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 4, "initializer_range": 0.08}
COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "num_experts_per_tok": 2}
# With 32 index heads, no token has all its ReLUs at zero, so scores do not tie.
_INDEXER: dict[str, Any] = {"index_n_heads": 32, "index_head_dim": 128, "q_lora_rank": 32, "moe_intermediate_size": 16}
_LATENT = _INDEXER | {"num_key_value_heads": 4, "intermediate_size": 32, "qk_nope_head_dim": 16, "v_head_dim": 24}
_LATENT |= {"index_topk": 8, "first_k_dense_replace": 9}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 163840 // 4}
# By `model_type`. Each has a layer of every kind.
SMALL: dict[str, dict[str, Any]] = {
    "deepseek_v32": _LATENT
    | {"num_hidden_layers": 2, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm_moe_dsa": _LATENT | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "shared", "full"]},
    "deepseek_v4": _INDEXER
    | {"num_hidden_layers": 3, "n_routed_experts": 2, "o_groups": 2, "o_lora_rank": 16, "hc_sinkhorn_iters": 2}
    | {"layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 10}}
    | {"index_topk": 3, "sliding_window": 6, "mlp_layer_types": ["moe"] * 3},
    "minimax_m3_vl_text": {"num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 64, "rotary_dim": 32}
    | {"index_n_heads": 2, "index_head_dim": 64, "index_block_size": 4, "index_topk_blocks": 3}
    | {"sparse_attention_config": {"sparse_attention_freq": [0, 1, 1]}}
    | {"mlp_layer_types": ["dense"] * 3, "dense_intermediate_size": 32},
    "hy_v4": _LATENT
    | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"], "mlp_layer_types": ["dense"] * 3}
    | {"hc_mult": 2},
    "axk2": _LATENT | {"num_hidden_layers": 2, "kv_lora_rank": 128, "qk_rope_head_dim": 32},
    "glm5_next_text": _LATENT
    | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "full_attention"]}
    | {"indexer_types": ["full", "full", "shared"], "mlp_layer_types": ["dense"] * 3, "index_kpool": 4}
    | {"linear_head_dim": 8, "linear_num_heads": 2, "hc_mult": 2, "hc_sinkhorn_iters": 2},
    "qwen4_exp_text": {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "full_attention"]}
    | {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 128, "num_key_value_heads": 2, "head_dim": 64}
    | {"indexer_budget": 8, "indexer_compress_ratio": 4, "hc_count": 2, "hc_lowrank": 8, "num_experts": 2}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "linear_num_key_heads": 1}
    | {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5]}},
}
_PROMPT, _STEPS, _TOLERANCE = 37, 3, 1e-4


def randomise(model: Any) -> None:
    """Norms, biases and sinks start as constants, which would hide a mix-up among them.

    The padding token's embedding starts as zero, which would make all its scores tie if it were sampled.
    """
    with torch.no_grad():
        model.get_input_embeddings().weight[0].normal_(std=0.08)
        for name, weight in model.named_parameters():
            if name.endswith(("sinks", "position_bias", "compress_ape")):
                weight.normal_()
            elif name.endswith("compress_gate"):
                weight.normal_(std=0.1)
            elif "norm" in name:
                weight.add_(0.2 * torch.randn_like(weight))


def _small_config(config: Any) -> Any:
    """It has the options that `config` sets, which may be new in this release, and none of its sizes."""
    small, defaults = COMMON | SMALL[config.model_type], type(config)().to_dict()
    options = {
        name: value
        for name, value in config.to_dict().items()
        if isinstance(value, bool | float | str) and name in defaults and value != defaults[name]
    }
    plain = {"dtype": torch.float32, "output_attentions": False, "return_dict": True}
    return type(config)(**copy.deepcopy(options | small | plain))


def _results(decoder: nn.Module, ids: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """Of a prompt with its backward pass, and then of some steps of decoding."""
    hidden = decoder(ids, use_cache=False).last_hidden_state
    (hidden * weights).sum().backward()
    found = {"the hidden states": hidden.detach()}
    gradients = [torch.zeros_like(one) if one.grad is None else one.grad for one in decoder.parameters()]
    found["the gradients"] = torch.cat([one.flatten() for one in gradients])
    with torch.no_grad():
        output = decoder(ids[:, :_PROMPT], use_cache=True)
        name = "cache" if "cache" in output else "past_key_values"
        steps = [decoder(token, use_cache=True, **{name: output[name]}) for token in ids[:, _PROMPT:].split(1, 1)]
    return found | {"the decoded states": torch.cat([step.last_hidden_state for step in steps], 1)}


def difference(decoder: Any, enable: Callable[[nn.Module], object]) -> str | None:
    """How a small model like `decoder` differs once it is enabled, in fp32 on the CPU, or None if it does not."""
    with (
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(0)
        stock = type(decoder)(_small_config(decoder.config)).float().eval()
        randomise(stock)
        ours, ids = copy.deepcopy(stock), torch.randint(2, COMMON["vocab_size"], (2, _PROMPT + _STEPS))
        enable(ours)
        weights = torch.randn(*ids.shape, COMMON["hidden_size"])
        wanted, got = _results(stock, ids, weights), _results(ours, ids, weights)
    for name, one in wanted.items():
        if not (error := float((got[name] - one).norm() / one.norm())) <= _TOLERANCE:
            return f"{name} differ by {error:.2g}"
    return None
