"""Saved indexers: one safetensors file, whose metadata has their recipe. docs/formats.md defines it."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from keysieve.integrations.transformers.dense.adding import Shape, new_indexers
from keysieve.integrations.transformers.dense.decoder import recipe_of
from keysieve.integrations.transformers.dense.indexer import UNROTATED, Indexer, Recipe
from keysieve.runtime import checks
from keysieve.runtime.files import replacing

FILE = "indexers.safetensors"
_FORMAT, _VERSION = "keysieve-indexers", "1"
_BASE, _SAMPLES, _FIRST_ROWS = "base.", 64, 64
_SIZES = ("model_type", "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads")
_LINEARS = ("wq", "wk", "weights_proj")


class Saved(NamedTuple):
    path: Path
    recipe: Recipe
    base: dict[str, Any]
    tensors: dict[str, Tensor]


def _described(decoder: Any) -> dict[str, Any]:
    return {"name": decoder.config.name_or_path} | {name: getattr(decoder.config, name, None) for name in _SIZES}


def samples_of(decoder: Any) -> dict[str, Tensor]:
    """Of the embeddings and of attention's weights, but for quantised and offloaded ones. Adapters do not show."""
    modules = {"embed_tokens": decoder.embed_tokens}
    for index, layer in enumerate(decoder.layers):
        modules |= {f"{index}.{name}": child for name, child in layer.self_attn.named_children()}
    samples = {}
    for name, module in modules.items():
        weight = getattr(module, "weight", None)
        if type(weight) is nn.Parameter and weight.dim() == 2 and weight.dtype in checks.FLOATS and not weight.is_meta:
            values = weight.detach()[:_FIRST_ROWS].flatten()  # which a resized vocabulary keeps
            samples[_BASE + name] = values[:: len(values) // _SAMPLES | 1][:_SAMPLES].float().cpu().contiguous()
    return samples


def _digest(tensors: Mapping[str, Tensor], settings: str) -> str:
    digest = hashlib.sha256(settings.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write(decoder: Any, folder: str | os.PathLike[str]) -> None:
    recipe, tensors = recipe_of(decoder), samples_of(decoder)
    for layer in recipe.layers:
        indexer = decoder.layers[layer].self_attn.indexer
        own = {"columns": indexer.columns}
        for name in _LINEARS:
            linear = getattr(indexer, name)
            if type(linear) is not nn.Linear or type(linear.weight) is not nn.Parameter:
                got = f"layer {layer}'s indexer.{name} is adapted, quantised or sharded"
                raise ValueError(f"{got}; it takes plain weights, so merge an adapter first")
            own |= {f"{name}.weight": linear.weight, f"{name}.bias": linear.bias}
        if not all(one.isfinite().all() for one in own.values()):
            raise ValueError(f"layer {layer}'s indexer holds NaN or infinite weights")
        tensors |= {f"{layer}.{name}": one.detach().cpu().contiguous() for name, one in own.items()}
    settings = json.dumps({"recipe": dataclasses.asdict(recipe), "base": _described(decoder)})
    metadata = {"format": _FORMAT, "version": _VERSION, "config": settings, "sha256": _digest(tensors, settings)}
    Path(folder).mkdir(parents=True, exist_ok=True)
    with replacing(Path(folder, FILE)) as draft:
        draft.write_bytes(save(tensors, metadata))


def read(folder: str | os.PathLike[str]) -> Saved:
    if not (path := Path(folder, FILE)).is_file():
        raise FileNotFoundError(f"{folder} has no {FILE}; it takes a folder that retrofit or save_indexers wrote")
    try:
        with safe_open(path, framework="pt", device="cpu") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if metadata.get("format") != _FORMAT:
                raise ValueError(f"{path} holds no indexers of keysieve's")
            if (version := metadata.get("version")) != _VERSION:
                raise ValueError(f"{path} has version {version}, and this keysieve reads {_VERSION}; upgrade it")
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error})") from error
    if _digest(tensors, metadata.get("config", "")) != metadata.get("sha256"):
        raise ValueError(f"{path} is damaged: its checksum is wrong")
    settings = json.loads(metadata["config"])
    recipe = Recipe(**settings["recipe"] | {"layers": tuple(settings["recipe"]["layers"])})
    return Saved(path, recipe, settings["base"], tensors)


def check_base(saved: Saved, decoder: Any) -> None:
    """A model is the same in fp32, bf16 and fp16."""
    trained_on, own = f"{saved.path} was trained on {saved.base['name'] or 'another model'}", _described(decoder)
    for name in _SIZES:
        if own[name] != saved.base[name]:
            raise ValueError(f"{trained_on}, whose {name} is {saved.base[name]!r}; this model's is {own[name]!r}")
    for name, values in samples_of(decoder).items():
        theirs = saved.tensors.get(name, values)
        if theirs.shape != values.shape or not torch.allclose(values, theirs, rtol=2**-7, atol=2**-23):
            raise ValueError(f"{trained_on}, and this model has other weights in {name.removeprefix(_BASE)}")


def indexers_of(saved: Saved, shapes: dict[int, Shape]) -> dict[int, Indexer]:
    """On their layers' devices, and in their dtype."""
    if lacking := [layer for layer in saved.recipe.layers if layer not in shapes]:
        raise ValueError(f"{saved.path} has indexers for layers {lacking}, which in this model have a sliding window")
    with torch.random.fork_rng({shape.device for shape in shapes.values() if shape.device.type == "cuda"}):
        indexers = new_indexers(saved.recipe, shapes)
    for layer, indexer in indexers.items():
        indexer.load_state_dict({name: saved.tensors[f"{layer}.{name}"] for name in indexer.state_dict()})
        if not UNROTATED <= int(indexer.columns.min()) <= int(indexer.columns.max()) < shapes[layer].angles:
            raise ValueError(
                f"{saved.path} was trained on a model whose RoPE has more than {shapes[layer].angles} dims"
            )
    return indexers
