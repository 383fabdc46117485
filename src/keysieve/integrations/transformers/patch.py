"""Putting our attention into a model, and taking it out again."""

import contextlib
import inspect
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from keysieve.errors import UnsupportedType
from keysieve.integrations.transformers.blocks import MiniMaxM3
from keysieve.integrations.transformers.cache import Format, PagedLayer
from keysieve.integrations.transformers.compressed import DeepseekV4
from keysieve.integrations.transformers.forward import Forward
from keysieve.integrations.transformers.latent import DeepseekV32, Glm5
from keysieve.integrations.transformers.selections import Selections
from keysieve.integrations.transformers.step import check_call, kept_layers, setting, step_of
from keysieve.integrations.transformers.versions import check_version
from keysieve.runtime import device as devices

Model = TypeVar("Model", bound=nn.Module)

_FAMILIES: dict[str, type[Forward]] = {
    "DeepseekV32Model": DeepseekV32,
    "GlmMoeDsaModel": Glm5,
    "DeepseekV4Model": DeepseekV4,
    "MiniMaxM3VLTextModel": MiniMaxM3,
}
_ATTRIBUTE = "_keysieve"


def enable(model: Model, *, fp8: bool = False) -> Model:
    """Runs the model's indexers and attention on keysieve, with the same weights and `state_dict`. Returns `model`.

    Args:
        model: a DeepSeek-V3.2, GLM-5, DeepSeek-V4 or MiniMax-M3 model of transformers, with or without a head.
        fp8: cache keys in the FP8 layouts that serving engines use, instead of the model's dtype.
    """
    check_version(transformers.__version__)
    if not isinstance(fp8, bool):
        raise TypeError(f"fp8 is a {type(fp8).__name__}; it takes a bool")
    decoders = _decoders(model)
    if not decoders:
        takes = "transformers' own DeepSeek-V3.2, GLM-5, DeepSeek-V4 or MiniMax-M3"
        raise UnsupportedType(f"model is a {type(model).__name__}; it takes {takes}")
    patches = [_Patch(decoder, fp8) for decoder in decoders]
    disable(model)
    for patch in patches:
        patch.apply()
    return model


def disable(model: Model) -> Model:
    """Restores the stock attention, if `enable` replaced it. Returns `model`."""
    for patch in _patches(model):
        patch.remove()
    return model


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[Mapping[int, Tensor]]:
    """Collects what the model selects inside the `with` block, by the index of each layer that has a selection.

    Each value is int32 [sequences, tokens, k], ascending and then -1, and counts positions without the padding.
    For DeepSeek-V4 they name compressed entries. For MiniMax-M3 they name blocks, as [sequences, tokens, kv_heads, k].
    """
    patches = _patches(model)
    if len(patches) != 1:
        raise ValueError(f"model has {len(patches)} decoders with keysieve enabled; record takes one, after enable()")
    forwards, selections = patches[0].forwards, Selections()
    if forwards[0].selections is not None:
        raise ValueError("model is being recorded already")
    for forward in forwards:
        forward.selections = selections
    try:
        yield selections
    finally:
        for forward in forwards:
            forward.selections = None


def _is_stock(module: nn.Module, names: Container[str]) -> bool:
    return type(module).__name__ in names and type(module).__module__.startswith("transformers.models.")


def _decoders(model: object) -> list[Any]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [module for module in modules if _is_stock(module, _FAMILIES)]


def _patches(model: object) -> list["_Patch"]:
    return [getattr(decoder, _ATTRIBUTE) for decoder in _decoders(model) if hasattr(decoder, _ATTRIBUTE)]


def _forward_name(module: nn.Module) -> str:
    """accelerate's `forward` moves tensors between devices and then calls `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


class _Patch:
    """One decoder's replacements. Making it checks the decoder and changes nothing."""

    def __init__(self, decoder: Any, fp8: bool) -> None:
        self.decoder, self.fp8, self.family = decoder, fp8, _FAMILIES[type(decoder).__name__]
        self.forwards = [self.family(layer.self_attn, index) for index, layer in enumerate(decoder.layers)]
        self.parameters = list(inspect.signature(type(decoder).forward).parameters)[1:]
        loaded = not all(weight.is_meta for weight in decoder.parameters())
        for forward in self.forwards:
            if not _is_stock(forward.module, [self.family.stock_name]):
                got = f"layer {forward.index}'s attention is a {type(forward.module).__name__}"
                raise UnsupportedType(f"{got}; keysieve takes transformers' own {self.family.stock_name}")
            for name, weight in forward.module.named_parameters():
                if type(weight).__name__ == "DTensor":
                    raise UnsupportedType(f"layer {forward.index}'s {name} is sharded; keysieve takes it whole")
            forward.check_modules(loaded)
        self.family.check_config(decoder.config, fp8)
        self._format()

    def _format(self) -> Format:
        """Checked on every call too, since a model can be moved or converted after `enable`."""
        weight = self.decoder.embed_tokens.weight
        on_gpu = devices.gpu_of(weight.device) is not None
        dtypes = self.family.dtypes if on_gpu else (*self.family.dtypes, torch.float32)
        if not self.fp8 and weight.dtype not in dtypes:
            got, takes = f"{weight.dtype} on {weight.device}", " or ".join(map(str, dtypes))
            raise UnsupportedType(f"the model is {got}; there keysieve takes {takes}, or fp8=True")
        return Format(type(self.decoder).__name__, weight.dtype, self.fp8)

    def apply(self) -> None:
        self.replaced = [vars(one.module).get(_forward_name(one.module)) for one in self.forwards]
        for forward in self.forwards:
            setattr(forward.module, _forward_name(forward.module), forward)
        self.hook = self.decoder.register_forward_pre_hook(self._before_call, with_kwargs=True)
        setattr(self.decoder, _ATTRIBUTE, self)

    def remove(self) -> None:
        for forward, replaced in zip(self.forwards, self.replaced, strict=True):
            module, name = forward.module, _forward_name(forward.module)
            if replaced is None and name == "forward":
                del module.forward
            else:
                setattr(module, name, replaced or type(module).forward.__get__(module))
        self.hook.remove()
        delattr(self.decoder, _ATTRIBUTE)

    def _before_call(
        self, decoder: Any, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Hands the layers a `Step` as their mask. The decoder builds no mask when it is given a dict of them."""
        arguments = dict(zip(self.parameters, positional, strict=False)) | keywords
        given = [arguments[name] for name in ("input_ids", "inputs_embeds") if arguments.get(name) is not None]
        if len(given) != 1:
            return None  # the decoder refuses this itself
        cache_name = "cache" if "cache" in self.parameters else "past_key_values"
        caches = [arguments.pop(name, None) for name in (cache_name, "past_key_values")]
        cache = caches[1] if caches[0] is None else caches[0]
        if cache is None and setting(decoder, arguments, "use_cache"):
            cache = DynamicCache()

        filled_by, count = self._format(), len(self.forwards)
        layers = None if cache is None else kept_layers(cache, filled_by, count)
        check_call(decoder, arguments, cache is not None)
        step = step_of(given[0], arguments.get("attention_mask"), layers[0].mask if layers else None, filled_by)
        with torch.no_grad():
            for forward in self.forwards:
                forward.check_modules(True)
                forward.check_step(step, arguments.get("position_ids"))
        if cache is not None:
            cache.layers = layers or [PagedLayer(filled_by, self.family.is_croppable) for _ in range(count)]
            step = replace(step, layers=cache.layers)
        if self.family.needs_own_position_ids and arguments.get("position_ids") is None:
            arguments["position_ids"] = step.positions.clamp(min=0).long()
        return (), arguments | {cache_name: cache, "attention_mask": dict.fromkeys(decoder.config.layer_types, step)}
