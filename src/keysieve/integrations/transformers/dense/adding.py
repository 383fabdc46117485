"""Giving a dense model indexers, once its attention has been seen to be the kind that we can replace."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve.errors import Unsupported, UnsupportedValue
from keysieve.integrations.transformers.dense.decoder import RECIPE, Visit, full_layers, watching
from keysieve.integrations.transformers.dense.indexer import Indexer, Recipe
from keysieve.integrations.transformers.dense.interface import causal_sdpa
from keysieve.integrations.transformers.forward import STEP
from keysieve.runtime import checks

MOST_DEFAULT_HEADS = 16
_PROBE_TOKENS, _TOLERANCE = 12, 2**-5


class Shape(NamedTuple):
    """Of one attention layer and its input."""

    heads: int
    hidden_size: int
    angles: int
    device: torch.device
    dtype: torch.dtype


def _checked(visit: Visit, shapes: dict[int, Shape]) -> Tensor:
    """The stock output, if plain causal attention in the same place gives it too."""
    module, hidden = visit.module, visit.hidden
    name = f"layer {visit.layer}'s {type(module).__name__}"

    def attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        if k.shape != v.shape or k.shape[1] != q.shape[1] or k.shape[3] > checks.MAX_HEAD_DIM:
            got = f"{name} has keys of {list(k.shape[1:])} and values of {list(v.shape[1:])} for {q.shape[1]} tokens"
            raise UnsupportedValue(f"{got}; keysieve takes one shape, with at most {checks.MAX_HEAD_DIM} dims")
        shapes[visit.layer] = Shape(q.shape[2], hidden.shape[2], visit.angles[0].shape[1], hidden.device, hidden.dtype)
        return causal_sdpa(q, k, v, scale)

    if STEP not in visit.arguments:
        raise UnsupportedValue(f"{name} is not passed the model's keyword arguments; keysieve takes one that is")
    try:
        ours = visit.run(attention).float()
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except Exception as cause:
        raise UnsupportedValue(f"{name} does not run with another attention function ({cause!r})") from cause
    stock: Tensor = type(module).forward(module, hidden_states=hidden, **visit.arguments)[0]
    if not (ours - stock).norm() <= _TOLERANCE * stock.float().norm():
        raise UnsupportedValue(f"{name} does not give what plain causal attention does; keysieve takes that")
    return stock


def shapes_of(decoder: Any) -> dict[int, Shape]:
    """By layer, for those that attend to every key. It runs the model on a few tokens."""
    if hasattr(decoder, RECIPE) or any(hasattr(getattr(one, "self_attn", None), "indexer") for one in decoder.layers):
        raise ValueError("model has indexers already; it takes a dense one")
    embeddings, layers, shapes = decoder.embed_tokens, full_layers(decoder), dict[int, Shape]()
    if all(weight.is_meta for weight in decoder.parameters()):
        raise UnsupportedValue("model is on the meta device; it takes one that can run")
    device = "cpu" if embeddings.weight.is_meta else embeddings.weight.device
    tokens = torch.linspace(1, len(embeddings.weight) - 1, _PROBE_TOKENS, device=device).long()[None]
    with watching(decoder, layers, lambda visit: _checked(visit, shapes)):
        decoder(input_ids=tokens, use_cache=False, **{STEP: None})
    return shapes


def sparse_layers(shapes: dict[int, Shape], dense_layers: Collection[int]) -> tuple[int, ...]:
    if strangers := [layer for layer in dense_layers if layer not in shapes]:
        raise ValueError(f"dense_layers has {strangers}; it takes layers that attend to every key, {list(shapes)}")
    if not (layers := tuple(layer for layer in shapes if layer not in dense_layers)):
        raise ValueError("dense_layers has every layer; it must leave one to have an indexer")
    return layers


def new_indexers(recipe: Recipe, shapes: dict[int, Shape]) -> dict[int, Indexer]:
    return {layer: Indexer(recipe, *shapes[layer][1:]) for layer in recipe.layers}


def attach(decoder: Any, recipe: Recipe, indexers: dict[int, Indexer]) -> None:
    for layer, indexer in indexers.items():
        attention = decoder.layers[layer].self_attn
        attention.indexer = indexer.train(attention.training)
    setattr(decoder, RECIPE, recipe)


def detach(decoder: Any) -> None:
    for layer in vars(decoder).pop(RECIPE).layers:
        del decoder.layers[layer].self_attn.indexer
