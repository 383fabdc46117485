"""Finding a dense model's decoder, and watching its attention layers run."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from keysieve.errors import UnsupportedType, UnsupportedValue
from keysieve.integrations.transformers.dense.indexer import Recipe
from keysieve.integrations.transformers.dense.interface import Attention, redirected, run_around
from keysieve.integrations.transformers.forward import forward_name

FULL, SLIDING = "full_attention", "sliding_attention"
RECIPE = "_keysieve_recipe"  # an attribute of a decoder that has been given indexers


def layer_kinds(config: Any) -> list[str]:
    """Models without `layer_types` have a window in every layer or in none."""
    kind = FULL if getattr(config, "sliding_window", None) is None else SLIDING
    return list(getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers)


def _is_decoder(module: nn.Module) -> bool:
    parts = all(hasattr(module, name) for name in ("layers", "embed_tokens", "config"))
    return parts and type(module).__module__.startswith("transformers.models.")


def decoder_of(model: object) -> Any:
    found = [one for one in (model.modules() if isinstance(model, nn.Module) else ()) if _is_decoder(one)]
    found = [one for one in found if not any(child in found for child in list(one.modules())[1:])]
    if len(found) != 1 or getattr(found[0].config, "is_encoder_decoder", False):
        takes = "one of transformers' own decoders with grouped-query attention and RoPE, such as Llama or Qwen3"
        raise UnsupportedType(f"model is a {type(model).__name__}; it takes {takes}")
    return found[0]


def recipe_of(decoder: Any) -> Recipe:
    if not hasattr(decoder, RECIPE):
        raise ValueError("model has no indexers of keysieve's; it takes one after add_indexers() or load_indexers()")
    recipe: Recipe = getattr(decoder, RECIPE)
    return recipe


def full_layers(decoder: Any) -> list[int]:
    """Those that attend to every key."""
    kinds, name = layer_kinds(decoder.config)[: len(decoder.layers)], type(decoder).__name__
    if others := sorted(set(kinds) - {FULL, SLIDING}):
        raise UnsupportedValue(f"{name} has layers of {', '.join(others)}; keysieve takes {FULL} and {SLIDING}")
    if FULL not in kinds:
        window = decoder.config.sliding_window
        raise UnsupportedValue(f"every layer of {name} has a sliding window of {window}; keysieve takes {FULL} in some")
    layers = [index for index, kind in enumerate(kinds) if kind == FULL]
    if not all(hasattr(getattr(decoder.layers[index], "self_attn", None), "config") for index in layers):
        raise UnsupportedType(f"{name}'s layers have no self_attn that takes transformers' attention functions")
    return layers


class Visit(NamedTuple):
    """One call of a layer's attention, while it is watched. `hidden` is [batch, tokens, hidden_size]."""

    layer: int
    module: Any
    hidden: Tensor
    arguments: dict[str, Any]

    @property
    def angles(self) -> tuple[Tensor, Tensor]:
        """cos and sin, as [tokens, angles]. Every sequence has the same positions."""
        found = self.arguments.get("position_embeddings")
        if not (isinstance(found, tuple) and len(found) == 2 and all(one.dim() == 3 for one in found)):
            got = f"layer {self.layer}'s {type(self.module).__name__} is given no cos and sin"
            raise UnsupportedValue(f"{got}; keysieve takes a model with RoPE")
        return found[0][0], found[1][0]

    def run(self, attention: Attention, hidden: Tensor | None = None, **changes: Any) -> Tensor:
        """The module's output with this attention, and perhaps other arguments."""
        with redirected(self.module):
            return run_around(
                self.module, attention, self.hidden if hidden is None else hidden, self.arguments | changes
            )


@contextlib.contextmanager
def watching(decoder: Any, layers: Iterable[int], visit: Callable[[Visit], Tensor]) -> Iterator[None]:
    """Inside, the model is in eval mode and takes no gradients, and `visit` gives these layers' attention outputs."""

    def forward_of(layer: int, module: Any) -> Callable[..., tuple[Tensor, None]]:
        def forward(hidden_states: Tensor, *others: Any, **arguments: Any) -> tuple[Tensor, None]:
            if others:
                raise UnsupportedType(f"layer {layer} passes its attention arguments by position; keysieve takes names")
            return visit(Visit(layer, module, hidden_states, arguments)), None

        return forward

    with contextlib.ExitStack() as undo, torch.no_grad():
        for module in decoder.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for layer in layers:
            module = decoder.layers[layer].self_attn
            name, own = forward_name(module), vars(module)
            undo.callback(*((own.__setitem__, name, own[name]) if name in own else (own.pop, name)))
            own[name] = forward_of(layer, module)
        yield
