"""Putting our attention into a model, and taking it out again."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, StaticCache

from keysieve.errors import UnsupportedType, UnsupportedValue
from keysieve.integrations.transformers.blocks import MiniMaxM3
from keysieve.integrations.transformers.cache import Format, PagedLayer
from keysieve.integrations.transformers.columns import COLUMN
from keysieve.integrations.transformers.compressed import DeepseekV4
from keysieve.integrations.transformers.dense.attention import Retrofitted
from keysieve.integrations.transformers.dense.decoder import RECIPE, layer_kinds
from keysieve.integrations.transformers.dense.prefill import Prefill, prompt_rows
from keysieve.integrations.transformers.forward import LINEAR, Forward, forward_name, is_sharded
from keysieve.integrations.transformers.latent import AxK2, DeepseekV32, Glm5, Hunyuan4
from keysieve.integrations.transformers.layers import begin_update, layers_for, static_room
from keysieve.integrations.transformers.losses import NOT_TRAINING, Losses, Stage, WithIndexerLoss
from keysieve.integrations.transformers.packing import RESTART, PackedCache, find_packing
from keysieve.integrations.transformers.pooled import Glm5Next, Qwen4Exp
from keysieve.integrations.transformers.replayed import checked_record, for_call
from keysieve.integrations.transformers.step import Step, check_call, in_graph, setting, step_of
from keysieve.integrations.transformers.teaching import leave_to_trainer
from keysieve.runtime import device as devices
from keysieve.runtime.refusal import refusal

FAMILIES: dict[str, type[Forward]] = {
    "DeepseekV32Model": DeepseekV32,
    "GlmMoeDsaModel": Glm5,
    "DeepseekV4Model": DeepseekV4,
    "MiniMaxM3VLTextModel": MiniMaxM3,
    "Glm5NextTextModel": Glm5Next,
    "Qwen4ExpTextModel": Qwen4Exp,
    "HYV4Model": Hunyuan4,
    "AXK2Model": AxK2,
}
ATTRIBUTE = "_keysieve"


class Options(NamedTuple):
    batch_invariant: bool = False
    indexer_loss: Stage | None = None
    indexer_weight: float = 1.0
    prefill: Prefill = "sparse"


def is_stock(module: nn.Module, names: Container[str]) -> bool:
    return type(module).__name__ in names and type(module).__module__.startswith("transformers.models.")


@torch.compiler.assume_constant_result
def _on_gpu(device: torch.device) -> bool:
    return devices.gpu_of(device) is not None


def _mapped(output: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """A model's output with `function` applied to its activations."""
    if isinstance(output, dict):
        for name, value in list(output.items()):
            output[name] = _mapped(value, function)
    if type(output) in (tuple, list):
        return type(output)(_mapped(value, function) for value in output)
    return function(output) if isinstance(output, Tensor) and output.is_floating_point() else output


class _Patch:
    """One decoder's replacements. Making it checks the decoder and changes nothing."""

    generators: Sequence[Any] = ()
    options = Options()
    replayed: dict[int, Tensor] | None = None
    _losses: Losses | None = None
    _loss_functions: Sequence[tuple[Any, Any]] = ()  # each generator's own, if it had one

    def __init__(self, decoder: Any, fp8: bool, generators: Sequence[Any], options: Options) -> None:
        self.decoder, self.fp8, self.family = decoder, fp8, FAMILIES.get(type(decoder).__name__, Retrofitted)
        self.generators, self.options, kinds = generators, options, layer_kinds(decoder.config)
        self.forwards = [
            self.family(layer, index)
            for index, layer in enumerate(decoder.layers)
            if kinds[index] != self.family.kept_kind
        ]
        if options.prefill == "dense" and self.family is not Retrofitted:
            got = f"prefill is 'dense', but a {type(decoder).__name__} was trained with sparse prompts"
            raise UnsupportedValue(f"{got}; it takes 'sparse'")
        if not self.forwards:
            raise UnsupportedValue("config.layer_types has only linear attention; keysieve takes sparse layers")
        self.parameters = list(inspect.signature(type(decoder).forward).parameters)[1:]
        loaded = not all(weight.is_meta for weight in decoder.parameters())
        for forward in self.forwards:
            if not is_stock(forward.module, [self.family.stock_name or type(forward.module).__name__]):
                got = f"layer {forward.index}'s attention is a {type(forward.module).__name__}"
                raise UnsupportedType(f"{got}; keysieve takes transformers' own {self.family.stock_name or 'class'}")
            for name, weight in forward.module.named_parameters():
                if is_sharded(weight):
                    raise UnsupportedType(f"layer {forward.index}'s {name} is sharded; keysieve takes it whole")
            forward.check_modules(loaded)
        self.family.check_config(decoder.config, fp8)
        if options.indexer_loss is not None:
            if not self.family.has_indexer_loss or fp8:
                got = "fp8 is set, which has no gradients" if fp8 else "none is published for pooled index keys"
                raise UnsupportedValue(f"indexer_loss is {options.indexer_loss!r}, but {got}; it takes None")
            if not any(forward.selects() for forward in self.forwards):
                raise ValueError(
                    f"indexer_loss is {options.indexer_loss!r}, but no layer has an indexer; it takes None"
                )
        if decoder.embed_tokens.weight.dtype != torch.float32:  # which a call may autocast
            self._dtype()

    def _dtype(self) -> torch.dtype:
        """The model's, or where that is fp32 and the device does not take it, autocast's."""
        weight = self.decoder.embed_tokens.weight
        dtype: torch.dtype = weight.dtype
        if self.fp8 or (dtype == torch.float32 and not _on_gpu(weight.device)):
            return dtype
        if dtype == torch.float32 and torch.is_autocast_enabled(weight.device.type):
            dtype = torch.get_autocast_dtype(weight.device.type)
        if dtype not in self.family.dtypes:
            got, takes = f"{dtype} on {weight.device}", " or ".join(map(str, self.family.dtypes))
            raise UnsupportedType(f"the model is {got}; there keysieve takes {takes}, autocast to that, or fp8=True")
        return dtype

    def latest_losses(self) -> Losses:
        return self._losses or Losses()

    def _checked(self, selections: object) -> dict[int, Tensor]:
        if self.replayed is not None:
            raise ValueError("model is replaying already")
        return checked_record(selections, [one.index for one in self.forwards if one.selects()])

    @contextlib.contextmanager
    def replaying(self, selections: object) -> Iterator[None]:
        self.replayed = self._checked(selections)
        try:
            yield
        finally:
            self.replayed = None

    @torch.compiler.assume_constant_result
    def _check_model(self, sequences: int, continues: bool) -> None:
        """A model can be adapted, moved or converted after `enable`. torch.compile runs this once, as it traces."""
        weight = self.decoder.embed_tokens.weight
        for forward in self.forwards:
            forward.check_modules(True)
            forward.probe(sequences, weight.dtype, weight.device, continues)

    def apply(self) -> None:
        self.replaced = [vars(one.module).get(forward_name(one.module)) for one in self.forwards]
        for forward in self.forwards:
            setattr(forward.module, forward_name(forward.module), forward)
            forward.enter()
        self.hooks = [self.decoder.register_forward_pre_hook(self._before_call, with_kwargs=True)]
        for generator in self.generators:
            generator.create_masks_for_generate = self._mask_for_generate
        if self.options.indexer_loss is not None:
            self.hooks.append(self.decoder.register_forward_hook(self._after_call, prepend=True))
            self._loss_functions = [(one, vars(one).get("_loss_function")) for one in self.generators]
            for one in self.generators:
                one.loss_function = WithIndexerLoss(one.loss_function, self.latest_losses)
        setattr(self.decoder, ATTRIBUTE, self)

    def remove(self) -> None:
        for forward, replaced in zip(self.forwards, self.replaced, strict=True):
            module, name = forward.module, forward_name(forward.module)
            forward.leave()
            if replaced is None and name == "forward":
                del module.forward
            else:
                setattr(module, name, replaced or type(module).forward.__get__(module))
        for hook in self.hooks:
            hook.remove()
        for generator in self.generators:
            vars(generator).pop("create_masks_for_generate", None)
        for generator, own in self._loss_functions:
            if own is None:
                del generator._loss_function
            else:
                generator.loss_function = own
        delattr(self.decoder, ATTRIBUTE)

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
        """Hands the layers a `Step` in place of their mask."""
        arguments = dict(zip(self.parameters, positional, strict=False)) | keywords
        given = [arguments[name] for name in ("input_ids", "inputs_embeds") if arguments.get(name) is not None]
        if len(given) != 1:
            return None  # the decoder refuses this itself
        cache_name, inputs, mask = self._cache_name(), given[0], arguments.get("attention_mask")
        caches = [arguments.pop(name, None) for name in (cache_name, "past_key_values")]
        cache = caches[1] if caches[0] is None else caches[0]
        checkpoints = decoder.training and getattr(decoder, "gradient_checkpointing", False) and torch.is_grad_enabled()
        wants_cache = cache is None and setting(decoder, arguments, "use_cache") and not checkpoints

        check_call(decoder, arguments)
        column = arguments.pop(COLUMN, None)
        replayed = self.replayed if column is None else self._checked(column)
        filled_by = Format(type(decoder).__name__, self._dtype(), self.fp8)
        packing = find_packing(arguments, inputs, cache is not None, wants_cache, decoder.training)
        if packing is not None and LINEAR in layer_kinds(decoder.config):
            raise UnsupportedValue(f"{RESTART}; with linear attention keysieve takes one sequence in each row")
        if wants_cache:
            cache = DynamicCache() if packing is None else PackedCache()
        indices, layers = [one.index for one in self.forwards if one.index < decoder.config.num_hidden_layers], None
        if cache is not None and packing is None:
            layers = layers_for(cache, indices, filled_by, inputs)
        first = None if layers is None else layers[indices[0]]
        step = step_of(inputs, mask, first, filled_by)
        self._check_model(operator.index(len(inputs)), step.continues)
        step = self._with_options(step if packing is None else step.packed(packing), first, replayed is not None)
        if replayed is not None:
            step = self._replaying(step, replayed, first)
        for forward in self.forwards:
            forward.check_step(step, arguments.get("position_ids"))
        if layers is not None:
            begin_update(cache, layers, decoder.config)
            step = replace(step, layers=layers)
        if self.family.needs_own_position_ids and arguments.get("position_ids") is None:
            arguments["position_ids"] = step.positions.clamp(min=0).long()
        return (), arguments | {cache_name: cache} | self.family.masks(decoder, step, cache, arguments)

    def _after_call(self, decoder: Any, _: Any, output: Any) -> Any:
        return self._tied(output) if torch.is_grad_enabled() else None

    @torch.compiler.disable(reason="the indexers' loss must see which backward passes reach it")
    def _tied(self, output: Any) -> Any:
        """The decoder's output, through which a backward pass now teaches the indexers, or raises."""
        if not self.decoder.training:
            if not any(weight.requires_grad for weight in self.decoder.parameters()):
                return output
            return _mapped(output, lambda one: one + refusal(NOT_TRAINING, [], one.device))
        losses = self.latest_losses()
        tied = losses.close(may_be_scaled=self._dtype() == torch.float16)
        leave_to_trainer(losses)
        return _mapped(output, tied)

    def _with_options(self, step: Step, layer: PagedLayer | None, replays: bool) -> Step:
        why = None
        if self.fp8:
            why = "keysieve has no gradients with fp8=True; call enable(model) without it"
        elif layer is not None and (layer.is_compileable or layer.get_seq_length()):
            why = "keysieve has no gradients through a static cache, or one that holds tokens; give the whole sequence"
        is_training = self.decoder.training and torch.is_grad_enabled()
        if is_training and why is not None:
            raise RuntimeError(f"the model is in training mode, and {why}, or call model.eval()")
        if self.family is Retrofitted:
            step = self._with_prompts(step, is_training and not replays)
        stage = self.options.indexer_loss if is_training else None
        if self.options.indexer_loss is not None:
            self._losses = Losses(step.positions >= 0, step.sequences(), self.options.indexer_weight)
        return replace(
            step,
            batch_invariant=self.options.batch_invariant,
            why_no_gradients=why,
            is_training=is_training,
            stage=stage,
            losses=self._losses if stage else None,
        )

    def _with_prompts(self, step: Step, trains_on_its_own: bool) -> Step:
        dense, whole = self.options.prefill == "dense", not step.continues and step.packing is None
        if dense and trains_on_its_own and self.options.indexer_loss != "warm-up":
            got = "the model is in training mode with prefill='dense', so nothing would be sparse"
            raise ValueError(f"{got}; load or enable it with prefill='sparse', or replay a record")
        is_plain = whole and not in_graph(step.positions) and bool((step.positions >= 0).all())
        return replace(step, may_be_dense=dense, prompts=dense and prompt_rows(step), is_plain=is_plain)

    @torch.compiler.disable(reason="replay() checks the selections on the host, so it cannot take fullgraph=True")
    def _replaying(self, step: Step, selections: dict[int, Tensor], layer: PagedLayer | None) -> Step:
        if step.stage == "warm-up":
            raise ValueError('the model replays selections, but under indexer_loss="warm-up" it attends to all keys')
        start, real = 0 if layer is None else int(layer.get_seq_length()), step.positions >= 0
        replayed = {
            one.index: for_call(one.index, selections[one.index], start, one.selectable(step), real, step.may_be_dense)
            for one in self.forwards
            if one.index in selections
        }
        return replace(step, replayed=replayed)


def decoders_of(model: object) -> list[Any]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [module for module in modules if is_stock(module, FAMILIES) or RECIPE in vars(module)]


def patches_of(model: object) -> list[_Patch]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [vars(module)[ATTRIBUTE] for module in modules if ATTRIBUTE in vars(module)]
