"""Putting our attention into a model, and taking it out again."""

import contextlib
import inspect
import operator
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, StaticCache

from keysieve.errors import UnsupportedType, UnsupportedValue
from keysieve.integrations.transformers.blocks import MiniMaxM3
from keysieve.integrations.transformers.cache import Format, PagedLayer
from keysieve.integrations.transformers.compressed import DeepseekV4
from keysieve.integrations.transformers.forward import Forward
from keysieve.integrations.transformers.latent import AxK2, DeepseekV32, Glm5, Hunyuan4
from keysieve.integrations.transformers.layers import begin_update, layers_for, static_room
from keysieve.integrations.transformers.pooled import Glm5Next, Qwen4Exp
from keysieve.integrations.transformers.selections import Selections
from keysieve.integrations.transformers.step import check_call, setting, step_of
from keysieve.integrations.transformers.versions import check_version
from keysieve.runtime import device as devices

Model = TypeVar("Model", bound=nn.Module)

_FAMILIES: dict[str, type[Forward]] = {
    "DeepseekV32Model": DeepseekV32,
    "GlmMoeDsaModel": Glm5,
    "DeepseekV4Model": DeepseekV4,
    "MiniMaxM3VLTextModel": MiniMaxM3,
    "Glm5NextTextModel": Glm5Next,
    "Qwen4ExpTextModel": Qwen4Exp,
    "HYV4Model": Hunyuan4,
    "AXK2Model": AxK2,
}
_LINEAR = "linear_attention"  # such layers stay as they are
_ATTRIBUTE = "_keysieve"


def enable(model: Model, *, fp8: bool = False) -> Model:
    """Runs the model's indexers and attention on keysieve, with the same weights and `state_dict`. Returns `model`.

    Args:
        model: one of transformers' DeepSeek-V3.2 and V4, GLM-5 and 5.3-Flash, MiniMax-M3, Qwen3.8-Flash-Next,
            Hunyuan-4 or A.X-K2, with or without a head.
        fp8: cache keys in the FP8 layouts that serving engines use, instead of the model's dtype.
    """
    check_version(transformers.__version__)
    if not isinstance(fp8, bool):
        raise TypeError(f"fp8 is a {type(fp8).__name__}; it takes a bool")
    decoders = _decoders(model)
    if not decoders:
        takes = ", ".join(sorted(name for family in _FAMILIES.values() for name in family.model_types))
        got = f"model is a {type(model).__name__}"
        raise UnsupportedType(f"{got}; it takes transformers' own classes for one of these model_types: {takes}")
    patches = [_Patch(decoder, fp8, _generators(model, decoder)) for decoder in decoders]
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
    For DeepSeek-V4 they name compressed entries, and where index keys are pooled, pools. For MiniMax-M3 they name
    blocks, as [sequences, tokens, kv_heads, k].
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


def _generators(model: nn.Module, decoder: nn.Module) -> list[Any]:
    """The modules that `generate` with this decoder."""
    kind = transformers.GenerationMixin
    return [module for module in model.modules() if isinstance(module, kind) and decoder in module.modules()]


def _patches(model: object) -> list["_Patch"]:
    return [getattr(decoder, _ATTRIBUTE) for decoder in _decoders(model) if hasattr(decoder, _ATTRIBUTE)]


def _forward_name(module: nn.Module) -> str:
    """accelerate's `forward` moves tensors between devices and then calls `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


class _Patch:
    """One decoder's replacements. Making it checks the decoder and changes nothing."""

    generators: Sequence[Any] = ()

    def __init__(self, decoder: Any, fp8: bool, generators: Sequence[Any]) -> None:
        self.decoder, self.fp8, self.family = decoder, fp8, _FAMILIES[type(decoder).__name__]
        self.generators, kinds = generators, decoder.config.layer_types
        self.forwards = [
            self.family(layer.self_attn, index) for index, layer in enumerate(decoder.layers) if kinds[index] != _LINEAR
        ]
        if not self.forwards:
            raise UnsupportedValue("config.layer_types has only linear attention; keysieve takes sparse layers")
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
        self._dtype()

    def _dtype(self) -> torch.dtype:
        weight = self.decoder.embed_tokens.weight
        on_gpu = devices.gpu_of(weight.device) is not None
        dtypes = self.family.dtypes if on_gpu else (*self.family.dtypes, torch.float32)
        if not self.fp8 and weight.dtype not in dtypes:
            got, takes = f"{weight.dtype} on {weight.device}", " or ".join(map(str, dtypes))
            raise UnsupportedType(f"the model is {got}; there keysieve takes {takes}, or fp8=True")
        dtype: torch.dtype = weight.dtype
        return dtype

    @torch.compiler.assume_constant_result
    def _check_model(self, sequences: int) -> None:
        """A model can be adapted, moved or converted after `enable`. torch.compile runs this once, as it traces."""
        dtype, device = self._dtype(), self.decoder.embed_tokens.weight.device
        with torch.no_grad():
            for forward in self.forwards:
                forward.check_modules(True)
                forward.probe(sequences, dtype, device)

    def apply(self) -> None:
        self.replaced = [vars(one.module).get(_forward_name(one.module)) for one in self.forwards]
        for forward in self.forwards:
            setattr(forward.module, _forward_name(forward.module), forward)
        self.hook = self.decoder.register_forward_pre_hook(self._before_call, with_kwargs=True)
        for generator in self.generators:
            generator.create_masks_for_generate = self._mask_for_generate
        setattr(self.decoder, _ATTRIBUTE, self)

    def remove(self) -> None:
        for forward, replaced in zip(self.forwards, self.replaced, strict=True):
            module, name = forward.module, _forward_name(forward.module)
            if replaced is None and name == "forward":
                del module.forward
            else:
                setattr(module, name, replaced or type(module).forward.__get__(module))
        self.hook.remove()
        for generator in self.generators:
            vars(generator).pop("create_masks_for_generate", None)
        delattr(self.decoder, _ATTRIBUTE)

    def _cache_name(self) -> str:
        return "cache" if "cache" in self.parameters else "past_key_values"

    def _mask_for_generate(self, inputs_embeds: Tensor, attention_mask: Tensor | None, **others: Any) -> Tensor | None:
        """With a static cache `generate` builds the masks itself, outside the graph. Ours stays 2-D, at one width."""
        cache: Any = others.get("cache", others.get("past_key_values"))
        if type(cache) is not StaticCache:
            return attention_mask
        layer = cache.layers[self.forwards[0].index]
        if layer.is_initialized and not isinstance(layer, PagedLayer):
            # It allocated the stock layers early, as it will compile the first call too. So we allocate ours.
            token = inputs_embeds.new_zeros((len(inputs_embeds), 1), dtype=torch.int64)
            self.decoder(input_ids=token, **{self._cache_name(): cache})
            cache.reset()
        if attention_mask is None:
            return None
        return nn.functional.pad(attention_mask, (0, static_room(cache) - attention_mask.shape[1]))

    def _before_call(
        self, decoder: Any, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Hands the layers a `Step` as their mask. The decoder builds no mask when it is given a dict of them."""
        arguments = dict(zip(self.parameters, positional, strict=False)) | keywords
        given = [arguments[name] for name in ("input_ids", "inputs_embeds") if arguments.get(name) is not None]
        if len(given) != 1:
            return None  # the decoder refuses this itself
        cache_name, inputs, mask = self._cache_name(), given[0], arguments.get("attention_mask")
        caches = [arguments.pop(name, None) for name in (cache_name, "past_key_values")]
        cache = caches[1] if caches[0] is None else caches[0]
        if cache is None and setting(decoder, arguments, "use_cache"):
            cache = DynamicCache()

        check_call(decoder, arguments, cache is not None)
        self._check_model(operator.index(len(inputs)))
        filled_by = Format(type(decoder).__name__, decoder.embed_tokens.weight.dtype, self.fp8)
        indices, layers = [one.index for one in self.forwards if one.index < decoder.config.num_hidden_layers], None
        if cache is not None:
            layers = layers_for(cache, indices, filled_by, self.family.is_croppable, inputs)
        step = step_of(inputs, mask, None if layers is None else layers[indices[0]], filled_by)
        for forward in self.forwards:
            forward.check_step(step, arguments.get("position_ids"))
        if layers is not None:
            begin_update(cache, layers, decoder.config)
            step = replace(step, layers=layers)
        if self.family.needs_own_position_ids and arguments.get("position_ids") is None:
            arguments["position_ids"] = step.positions.clamp(min=0).long()
        masks: dict[str, Any] = dict.fromkeys(decoder.config.layer_types, step)
        if _LINEAR in masks:
            masks[_LINEAR] = None if mask is None else step.positions >= 0
        return (), arguments | {cache_name: cache, "attention_mask": masks}
