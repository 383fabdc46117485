"""One call of the decoder: what is refused, and what its layers need to know in place of a mask."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from keysieve.errors import UnsupportedType, UnsupportedValue
from keysieve.integrations.transformers.cache import Format, PagedLayer
from keysieve.runtime import checks

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Step:
    """A token's position counts the real tokens before it in its sequence."""

    mask: Tensor  # [sequences, tokens so far], False for padding
    before: Tensor  # [sequences, 1], the real tokens of earlier calls
    positions: Tensor  # [sequences, new tokens], -1 for padding
    filled_by: Format
    layers: list[PagedLayer] | None = None

    @property
    def end(self) -> int:
        return self.mask.shape[1]

    @property
    def start(self) -> int:
        return self.end - self.positions.shape[1]

    @functools.cached_property
    def real_first(self) -> Tensor:
        """[sequences, new tokens], the order that moves the padding after the real tokens."""
        return (self.positions >= 0).to(torch.uint8).argsort(dim=1, descending=True, stable=True)

    def on(self, device: torch.device) -> "Step":
        if device == self.positions.device:
            return self
        return replace(self, before=self.before.to(device), positions=self.positions.to(device))

    def parts(self) -> list[slice]:
        """Runs of the new tokens, short enough that their queries take little memory."""
        sequences, tokens = self.positions.shape
        span = max(1, _ROWS_AT_ONCE // sequences)
        return [slice(first, first + span) for first in range(0, tokens, span)]


def setting(decoder: Any, arguments: dict[str, Any], name: str) -> Any:
    """An argument of the call, or its default from the configuration."""
    return getattr(decoder.config, name, None) if arguments.get(name) is None else arguments[name]


def check_call(decoder: Any, arguments: dict[str, Any], has_cache: bool) -> None:
    if decoder.training and torch.is_grad_enabled():
        raise RuntimeError("the model is in training mode, and keysieve has no gradients; call model.eval()")
    if decoder.training and getattr(decoder.config, "attention_dropout", 0):
        raise UnsupportedValue("the model is in training mode with attention_dropout; keysieve drops nothing")
    if setting(decoder, arguments, "output_attentions"):
        raise UnsupportedValue(
            "output_attentions is set, but keysieve forms no attention weights; record() gives the keys"
        )
    if setting(decoder, arguments, "is_causal") is False:
        raise UnsupportedValue("is_causal is False; keysieve takes causal attention")
    mask, ids = arguments.get("attention_mask"), arguments.get("position_ids")
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        got = f"{mask.dim()}-D" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise UnsupportedValue(f"attention_mask is {got}; keysieve takes a 2-D padding mask, and no custom mask")
    # These are the two ways in which transformers recognises packing.
    restarts = mask is None and not has_cache and ids is not None and bool((ids.diff() != 1).any())
    if restarts or arguments.get("cu_seq_lens_q") is not None:
        cause = "position_ids restart" if restarts else "cu_seq_lens_q is given"
        raise UnsupportedValue(f"{cause}, which marks packed sequences; keysieve takes one sequence in each row")


def kept_layers(cache: Any, filled_by: Format, count: int) -> list[PagedLayer] | None:
    """The layers of a cache that earlier calls filled, or None if it is empty."""
    if type(cache) is not DynamicCache or cache.offloading:
        got = "offloaded" if getattr(cache, "offloading", False) else f"a {type(cache).__name__}"
        raise UnsupportedType(f"the cache is {got}; keysieve takes a plain DynamicCache")
    layers = [layer for layer in cache.layers if isinstance(layer, PagedLayer)]
    lengths = {layer.get_seq_length() for layer in cache.layers}
    if layers and (len(lengths) > 1 or any(layer.is_updating for layer in layers)):
        raise ValueError("the cache was left half written by a call that failed; start a new one")
    if not any(lengths):
        return None
    if not layers:
        raise UnsupportedValue(
            "the cache was filled by the stock model; keysieve takes an empty one, or one that it filled"
        )
    if (layers[0].filled_by, len(layers)) != (filled_by, count):
        got, takes = f"{len(layers)} layers of {layers[0].filled_by}", f"{count} of {filled_by}"
        raise ValueError(f"the cache holds {got}; this model takes {takes}")
    return layers


def step_of(inputs: Tensor, mask: Tensor | None, history: Tensor | None, filled_by: Format) -> Step:
    """`inputs` is [sequences, new tokens, ...], and `history` the mask that the cache was filled under."""
    sequences, tokens = inputs.shape[:2]
    if not sequences or not tokens:
        raise ValueError(f"the input has {sequences} sequences of {tokens} tokens; it takes at least one of each")
    if history is not None and len(history) != sequences:
        raise ValueError(f"the input has {sequences} sequences, but the cache has {len(history)}")
    start = 0 if history is None else history.shape[1]
    checks.integer("the context's length", start + tokens, 1, limit=checks.MAX_KEYS)
    shape = (sequences, start + tokens)
    if mask is None:
        mask = torch.ones(shape, dtype=torch.bool, device=inputs.device)
    elif mask.shape != shape:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}; it takes {list(shape)}, the cached tokens too")
    mask = (mask != 0).to(inputs.device)
    if history is not None and not torch.equal(mask[:, :start], history.to(inputs.device)):
        raise UnsupportedValue(
            "attention_mask differs from the one that the cache was filled under; keysieve drops padding"
        )
    before, new = mask[:, :start].sum(1, keepdim=True, dtype=torch.int32), mask[:, start:]
    return Step(mask, before, torch.where(new, before + new.cumsum(1, dtype=torch.int32) - 1, -1), filled_by)
