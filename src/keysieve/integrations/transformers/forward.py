"""What the replacements for the families' attention have in common."""

import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from keysieve.errors import UnsupportedType, UnsupportedValue
from keysieve.integrations.transformers import probes
from keysieve.integrations.transformers.cache import PagedLayer
from keysieve.integrations.transformers.call import Call
from keysieve.integrations.transformers.selections import Selections
from keysieve.integrations.transformers.step import Step, expect
from keysieve.ops.autograd.refusal import wanted
from keysieve.runtime.refusal import refusal

# We use the parts of these modules, and never call them as a whole.
_BYPASSED = ("indexer", "compressor", "scorer")

LINEAR = "linear_attention"
STEP = "keysieve_step"  # a keyword for the layers, where the step cannot go as their mask

# Takes a run of the new tokens. Returns the layer's output for them, and their selection if the layer has one.
Attend = Callable[[slice], tuple[Tensor, Tensor | None]]


class Forward(ABC):
    """Stands in for the `forward` of one stock attention module, whose weights and submodules it uses."""

    stock_name: ClassVar[str | None]  # None takes any of transformers' own
    kept_kind: ClassVar[str] = LINEAR  # of the layers that stay as they are
    model_types: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.bfloat16,)
    has_indexer_loss: ClassVar[bool] = True
    needs_own_position_ids: ClassVar[bool] = False
    bypassed_weights: ClassVar[tuple[tuple[str, str], ...]] = ()  # a submodule's path, and a weight that we read
    is_gathered_late = False  # by FSDP, as the layer is called

    def __init__(self, decoder_layer: Any, index: int) -> None:
        self.decoder_layer, self.module, self.index = decoder_layer, decoder_layer.self_attn, index
        self.selections: Selections | None = None

    @classmethod
    @abstractmethod
    def check_config(cls, config: Any, fp8: bool) -> None: ...

    @classmethod
    def masks(cls, decoder: Any, step: Step, cache: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments that bring the layers their step. A decoder builds no mask when it is given a dict of them."""
        masks: dict[str, Any] = dict.fromkeys(decoder.config.layer_types, step)
        if LINEAR in masks:
            masks[LINEAR] = None if arguments.get("attention_mask") is None else step.positions >= 0
        return {"attention_mask": masks}

    def enter(self) -> None:  # noqa: B027
        """Called as it takes the module's place, and `leave` as it gives that up."""

    def leave(self) -> None: ...  # noqa: B027

    def parts(self, step: Step) -> list[slice]:
        return step.parts()

    @abstractmethod
    def store(self, call: Call) -> Attend:
        """Caches the new tokens' keys."""

    def selects(self) -> bool:
        """Whether the layer attends to a selection."""
        return True

    @abstractmethod
    def selectable(self, step: Step) -> Tensor:
        """How many items each token selects from, in the shape of a selection without its last axis."""

    def check_modules(self, loaded: bool) -> None:
        """Called by `enable`, and before each step, as a model can be adapted or moved in between.

        Until it is `loaded`, all its weights are on the meta device.
        """
        modules = dict(self.module.named_modules())
        self.is_gathered_late = is_sharded(next(self.module.parameters()))
        for name, module in modules.items():
            kind, bypassed = type(module), name.rpartition(".")[2] in _BYPASSED
            # peft's wrapper hands us the active copy's attributes, unless its hooks choose a copy for each sequence.
            is_copy = kind.__name__ == "ModulesToSaveWrapper" and not module._forward_pre_hooks
            if bypassed and not is_copy and not kind.__module__.startswith(("transformers.models.", "keysieve.")):
                raise UnsupportedType(f"layer {self.index}'s {name} is a {kind.__name__}; keysieve takes the stock one")
            variants = vars(module).get("lora_variant", {}).values()
            if any(type(variant).__name__.startswith("ALora") for variant in variants):
                raise UnsupportedType(f"layer {self.index}'s {name} has an activated LoRA; keysieve takes plain ones")
        # accelerate brings an offloaded weight back when its module is called, which a bypassed one never is.
        for path, weight in self.bypassed_weights:
            if loaded and path in modules and getattr(modules[path], weight).is_meta:
                raise UnsupportedValue(f"layer {self.index}'s {path} is offloaded; keysieve takes it on a device")

    def probe(self, sequences: int, dtype: torch.dtype, device: torch.device, continues: bool) -> None:  # noqa: B027
        """Checks that call the model's modules, and wait for the answer. `continues` is as in `Step`."""

    def plain_entries(self, probe: Callable[[int], Tensor]) -> dict[str, Tensor]:
        """What each cache that is plain e4m3 under `fp8` gets from tokens of ±1, which `probe(dim)` makes."""
        return {}

    @torch.compiler.assume_constant_result
    def _scales(self, sequences: int, dtype: torch.dtype, device: torch.device) -> tuple[tuple[str, float], ...]:
        with probes.probing(device):
            entries = self.plain_entries(lambda dim: probes.tokens(sequences, dim, dtype, device))
        return tuple((name, probes.e4m3_scale(one)) for name, one in entries.items())

    def check_step(self, step: Step, position_ids: Tensor | None) -> None:  # noqa: B027
        """Called before any layer stores anything."""

    def passes_selection_on(self) -> bool:
        return False

    def outputs(self, out: Tensor, chosen: Tensor | None) -> tuple[Tensor | None, ...]:
        return out, None

    def stock(self, name: str, *default: Any) -> Any:
        """A function from the model's own file."""
        return getattr(sys.modules[type(self.module).__module__], name, *default)

    def __call__(
        self, hidden_states: Tensor, position_embeddings: Any = None, *_: Any, **arguments: Any
    ) -> tuple[Tensor | None, ...]:
        step = arguments.pop(STEP, None) or arguments.get("attention_mask")
        step = next(iter(step.values()), None) if isinstance(step, dict) else step
        if not isinstance(step, Step):
            raise RuntimeError("with keysieve enabled, attention runs only inside a call of the whole model")
        step = step.on(hidden_states.device)
        if step.stage is not None and not torch.is_grad_enabled():
            got = "the layer runs without gradients, as under reentrant checkpointing, so its indexer's loss has none"
            raise UnsupportedValue(f"{got}; keysieve takes use_reentrant=False")
        # A step outlives its call: checkpointing runs the layer again, and a quantiser catches its arguments.
        again = self.index in step.done
        if again and step.continues:
            raise UnsupportedValue(f"layer {self.index} has stored these tokens; it runs once where a cache continues")
        kept = None if step.layers is None or again else step.layers[self.index]
        layer = kept or PagedLayer(step.filled_by)
        if step.filled_by.fp8 and not step.continues:
            sequences = operator.index(len(hidden_states))
            layer.scales = dict(self._scales(sequences, hidden_states.dtype, hidden_states.device))
        arguments["position_embeddings"] = position_embeddings
        with torch.set_grad_enabled(step.why_no_gradients is None and torch.is_grad_enabled()):
            out, chosen = self._run(Call(hidden_states, step, layer, self.index, arguments))
        if self.selections is None or chosen is None or again:
            layer.stamp = None
        else:
            self._record(self.selections, layer, chosen)
        layer.advance(step.mask, hidden_states.shape[1])
        step.done.add(self.index)
        if step.why_no_gradients and torch.is_grad_enabled():
            inputs = [hidden_states, *self.module.parameters()]
            out = out + refusal(step.why_no_gradients, inputs, out.device) if wanted(*inputs) else out
        if step.losses is not None:
            out = step.losses.watching(self.index, out, self.is_gathered_late)
        return self.outputs(out, chosen)

    @torch.compiler.disable(reason="record() keeps selections outside the graph, so it cannot take fullgraph=True")
    def _record(self, selections: Selections, layer: PagedLayer, chosen: Tensor) -> None:
        kept = chosen.clone() if layer.is_compileable else chosen  # the next replay of a graph overwrites its results
        layer.stamp = selections.add(self.index, int(layer.get_seq_length()), kept, layer.stamp)

    def _run(self, call: Call) -> tuple[Tensor, Tensor | None]:
        attend, outs, kept = self.store(call), [], []
        # Outside training a backward pass seldom follows, so it recomputes, and memory stays as without gradients.
        recomputes = torch.is_grad_enabled() and not call.step.is_training
        for part in self.parts(call.step):
            out, chosen = checkpoint(attend, part, use_reentrant=False) if recomputes else attend(part)
            outs.append(out)
            if chosen is not None and (self.selections is not None or self.passes_selection_on()):
                kept.append(chosen)
        return _joined(outs), _joined(kept) if kept else None


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def forward_name(module: Any) -> str:
    """accelerate's `forward` moves tensors between devices and then calls `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def is_sharded(weight: Tensor) -> bool:
    return type(weight).__name__ == "DTensor"


def require(config: Any, name: str, value: int, when: str = "") -> None:
    if getattr(config, name) != value:
        raise UnsupportedValue(f"config.{name} is {getattr(config, name)}; keysieve takes {value}{when}")


def check_own_positions(step: Step, position_ids: Tensor | None) -> None:
    """For a stock model that takes from `position_ids` which keys a token sees."""
    if position_ids is not None:
        expect(
            (position_ids.to(step.mask.device) == step.positions) | (step.positions < 0),
            "position_ids do not count each sequence's real tokens from 0; "
            "with this model and release of transformers, keysieve takes only those",
        )
