"""Random models for vLLM, with the released attention shapes and small MLPs. Heads are those of one GPU in eight."""

import json
import math
from pathlib import Path

import torch
import transformers

VOCABULARY = 4096
LOAD_FORMAT = "keysieve_random"
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "dtype": "bfloat16"}
_LATENT = {"intermediate_size": 1024, "first_k_dense_replace": 999, "max_position_embeddings": 163840}
_V32 = _LATENT | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
_V4_LAYERS = ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")
# The released checkpoints' FP8 in blocks. With it, V4's experts are in MXFP4.
QUANTIZATION = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_FP8_SCALE = 2**-9
_FP4_RMS, _FP4_GROUP = 2.9, 32  # over all of e2m1's codes; the values that share an e8m0 scale


def _heads(count: int) -> dict:
    return {"num_attention_heads": count, "num_key_value_heads": count}


def _hybrid(layers: int) -> list[str]:
    return [("linear_attention", "full_attention")[layer % 2] for layer in range(layers)]


def _v41(layers: int) -> dict:
    """Its layers have a window alone, select, nominate candidates, select among those, and from then on share that."""
    if layers < 4:
        raise ValueError(f"deepseek-v4.1 takes 4 layers or more, not {layers}")
    return (
        {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41", "hidden_size": 5120}
        | {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64}
        | {"q_lora_rank": 1280, "o_lora_rank": 1024, "o_groups": 1, "sliding_window": 128, "rms_norm_eps": 1e-6}
        | {"max_position_embeddings": 163840, "compress_rope_theta": 1.6e5, "rope_theta": 1e4}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
        | {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 512}
        | {"compress_ratios": [0, 2] + [1] * (layers - 2), "kv_source_layer_ids": [1, 2]}
        | {"index_source_layer_ids": [1, 2, 3], "candidate_source_layer_id": 2}
        | {"candidate_topk_blocks": 2048, "candidate_block_size": 8}
        | {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "hidden_act": "silu", "swiglu_limit": 10.0}
        | {"n_routed_experts": 16, "n_shared_experts": 1, "num_experts_per_tok": 6, "moe_intermediate_size": 128}
        | {"norm_topk_prob": True, "topk_method": "noaux_tc", "scoring_func": "sqrtsoftplus"}
    )


# Each takes the number of layers. All else is the default of transformers' configuration class.
MODELS = {
    "deepseek-v3.2": lambda layers: _V32 | _heads(16),
    "deepseek-v3.2-wide": lambda layers: _V32 | _heads(128),
    "glm-5": lambda layers: (
        _LATENT
        | _heads(8)
        | {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "indexer_rope_interleave": True}
    ),
    "deepseek-v4": lambda layers: {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "num_attention_heads": 8,
        "o_groups": 1,
        "layer_types": [_V4_LAYERS[layer and 2 - layer % 2] for layer in range(layers)],
        "mlp_layer_types": ["moe"] * layers,
        "n_routed_experts": 16,
        "moe_intermediate_size": 128,
        "topk_method": "noaux_tc",
    },
    "deepseek-v4.1": _v41,
    "glm-5.3-flash": lambda layers: (
        _heads(8)
        | {"architectures": ["Glm5NextForCausalLM"], "model_type": "glm5_next_text", "indexer_rope_interleave": True}
        | {"layer_types": _hybrid(layers), "mlp_layer_types": ["dense"] * layers, "intermediate_size": 1024}
        | {"index_kpool": 4, "linear_num_heads": 8, "mhc": True, "mla_use_nope": True, "num_nextn_predict_layers": 0}
    ),
    "qwen3.8": lambda layers: (
        {"architectures": ["Qwen4ExpForCausalLM"], "model_type": "qwen4_exp_text", "layer_types": _hybrid(layers)}
        | {"num_attention_heads": 3, "num_key_value_heads": 1, "num_experts": 16, "max_position_embeddings": 163840}
        | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048}
        | {"indexer_compress_ratio": 4, "output_gate_type": "sigmoid"}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}}
    ),
    "minimax-m3": lambda layers: {
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "model_type": "minimax_m3_vl_text",
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "index_n_heads": 1,
        "sparse_attention_config": {"sparse_attention_freq": [1] * layers},
        "mlp_layer_types": ["dense"] * layers,
        "dense_intermediate_size": 1024,
    },
}


def write_config(folder: Path, model: str, layers: int, **changes: object) -> None:
    settings = _COMMON | MODELS[model](layers) | {"num_hidden_layers": layers} | changes
    if settings["model_type"] == "deepseek_v41":  # whose class is vLLM's own
        (folder / "config.json").write_text(json.dumps(settings))
    else:
        transformers.AutoConfig.for_model(settings.pop("model_type"), **settings).save_pretrained(folder)


@torch.no_grad()
def randomise(model: torch.nn.Module) -> None:
    """Every projection keeps unit variance. The engine's own dummy weights are so small that all keys would tie."""
    for number, (name, weight) in enumerate(model.named_parameters()):
        if weight.is_meta:  # of a vision tower that is left out
            continue
        generator = torch.Generator(weight.device).manual_seed(number)
        if weight.dtype == torch.float8_e4m3fn:
            values = torch.randn(weight.shape, generator=generator, device=weight.device)
            weight.copy_(values * weight.shape[-1] ** -0.5 / _FP8_SCALE)
        elif name.endswith("weight_scale_inv"):
            weight.copy_(torch.full(weight.shape, _FP8_SCALE))
        elif weight.dtype == torch.uint8 and name.endswith("weight_scale"):
            weight.fill_(127 - round(math.log2(_FP4_RMS * math.sqrt(_FP4_GROUP * weight.shape[-1]))))
        elif weight.dtype == torch.uint8:
            weight.random_(generator=generator)
        elif not weight.is_floating_point():
            weight.zero_()
        elif "norm" in name:
            weight.fill_(0.0 if name.endswith("bias") else 1.0)
        else:
            unit = weight.dim() < 2 or "embed" in name
            weight.normal_(std=1.0 if unit else weight.shape[-1] ** -0.5, generator=generator)


def register_loader() -> None:
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    @register_model_loader(LOAD_FORMAT)
    class RandomLoader(DummyModelLoader):
        def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
            randomise(model)
