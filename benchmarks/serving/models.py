"""Random models for vLLM, with the released attention shapes and small MLPs. Heads are those of one GPU in eight."""

from pathlib import Path

import torch
import transformers

VOCABULARY = 4096
LOAD_FORMAT = "keysieve_random"
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "dtype": "bfloat16"}
_LATENT = {"intermediate_size": 1024, "first_k_dense_replace": 999, "max_position_embeddings": 163840}
_V32 = _LATENT | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
_V4_LAYERS = ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")


def _heads(count: int) -> dict:
    return {"num_attention_heads": count, "num_key_value_heads": count}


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
    },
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
    transformers.AutoConfig.for_model(settings.pop("model_type"), **settings).save_pretrained(folder)


@torch.no_grad()
def randomise(model: torch.nn.Module) -> None:
    """Every projection keeps unit variance. The engine's own dummy weights are so small that all keys would tie."""
    for number, (name, weight) in enumerate(model.named_parameters()):
        generator = torch.Generator(weight.device).manual_seed(number)
        if not weight.is_floating_point():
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
