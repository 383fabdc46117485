"""Running a stock attention module around an attention function of ours, through transformers' `AttentionInterface`.

The module projects, norms and rotates as it always does, so nothing here restates a model.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AttentionInterface

from keysieve.errors import UnsupportedValue

# Takes q, k and v as [batch, tokens, heads, dim], and the softmax's scale. Returns the same shape.
Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]

_NAME = "keysieve"
_CACHE_NAMES = ("cache", "past_key_values")
_WOULD_CHANGE = {
    "softcap": "soft-caps its logits",
    "s_aux": "has learned sinks",
    "sliding_window": "has a sliding window that config.layer_types does not show",
    "dropout": "drops attention weights in training",
}


def _refuse(module: Any, what: str) -> NoReturn:
    raise UnsupportedValue(f"layer {module.layer_idx}'s {type(module).__name__} {what}; keysieve takes plain attention")


class _Handle:
    """Stands in for the mask and for the cache, and so brings one call's function to where attention is due."""

    def __init__(self, module: Any, attention: Attention, passed: Mapping[str, Any]) -> None:
        self._module, self._attention, self._passed, self.calls = module, attention, passed, 0

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(self._module, f"reads `{name}` of its mask or its cache")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        self.calls += 1
        scale, causal = options.pop("scaling", None), options.pop("is_causal", None)
        if not (getattr(self._module, "is_causal", True) if causal is None else causal):
            _refuse(self._module, "is not causal")
        for name, value in options.items():
            is_set = value is not None and (isinstance(value, Tensor) or bool(value))
            if is_set and (name in _WOULD_CHANGE or name not in self._passed):
                _refuse(self._module, _WOULD_CHANGE.get(name, f"gives attention `{name}`"))
        scale = q.shape[3] ** -0.5 if scale is None else float(scale)
        return self._attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale)


def _function(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Handle):
        _refuse(module, "makes a mask of its own")
    return attention_mask.attend(q, k, v, options), None


AttentionInterface.register(_NAME, _function)


def redirect(module: Any) -> Any:
    """Gives the module a configuration of its own that names our function. Returns the one that it had."""
    stock, module.config = module.config, copy.copy(module.config)
    module.config._attn_implementation_internal = _NAME
    return stock


@contextlib.contextmanager
def redirected(module: Any) -> Iterator[None]:
    stock = redirect(module)
    try:
        yield
    finally:
        module.config = stock


def run_around(module: Any, attention: Attention, hidden: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    """The output of a redirected module, given the other `arguments` that its decoder layer passed."""
    handle = _Handle(module, attention, arguments)
    replaced = {name: handle for name in ("attention_mask", *_CACHE_NAMES) if name in arguments}
    out: Tensor = type(module).forward(module, hidden_states=hidden, **{**arguments, **replaced})[0]
    if handle.calls != 1:
        _refuse(module, f"calls transformers' attention function {handle.calls} times")
    return out


def causal_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """An `Attention` for whole sequences without padding."""
    q, k, v = (one.to(v.dtype).transpose(1, 2) for one in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)
