"""The models whose layers can be generated."""

import torch

from keysieve.testing.block_layer import BlockModel
from keysieve.testing.kernels import kernel_names
from keysieve.testing.pooled_layer import PooledModel
from keysieve.testing.token_layer import TokenModel

PRESETS: dict[str, TokenModel | BlockModel | PooledModel] = {
    "deepseek-v3.2": TokenModel(index_heads=64, k=2048, heads=16, width=656, scale=192**-0.5),
    "glm-5": TokenModel(index_heads=32, k=2048, heads=8, width=656, scale=256**-0.5),
    "deepseek-v4": TokenModel(index_heads=64, k=512, heads=8, width=584, scale=512**-0.5, compression=4, window=128),
    "minimax-m3": BlockModel(k=16, heads=8),
    "deepseek-v4.1": TokenModel(
        index_heads=32,
        k=512,
        heads=8,
        width=584,
        scale=512**-0.5,
        window=128,
        index_format="mxfp4_index",
        candidates=2048,
    ),
    "glm-5.3-flash": PooledModel(
        index_heads=32, index_format="fp8_index", heads=8, scale=256**-0.5, latent_format="fp8_nope"
    ),
    "qwen3.8": PooledModel(index_heads=4, index_format="bf16", heads=3, scale=256**-0.5, kv_dim=256),
}


def decode_kernels(model: str, tokens: int, device: torch.device, gpu: str | None = None) -> dict[str, str]:
    """The kernels of one request's decode step."""
    with device:
        step = PRESETS[model].layer(1, tokens, hollow=True).step(1)
    return kernel_names(step.select, step.attend, gpu=gpu)
