"""What the replacements for the families' attention have in common."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from keysieve.errors import UnsupportedType, UnsupportedValue
from keysieve.formats.packed import PackedFormat
from keysieve.integrations.transformers.cache import PAGE_SIZE, PagedLayer, Pages
from keysieve.integrations.transformers.selections import Selections
from keysieve.integrations.transformers.step import Step, expect
from keysieve.runtime import checks

# We use the parts of these modules, and never call them as a whole.
_BYPASSED = ("indexer", "compressor", "scorer")

# Takes a run of the new tokens. Returns the layer's output for them, and their selection if the layer has one.
Attend = Callable[[slice], tuple[Tensor, Tensor | None]]


class Call(NamedTuple):
    hidden: Tensor
    step: Step
    layer: PagedLayer
    arguments: dict[str, Any]

    @property
    def fp8(self) -> bool:
        return self.step.filled_by.fp8

    @property
    def dtype(self) -> torch.dtype:
        """That of the queries, and of the caches unless they are FP8."""
        return torch.bfloat16 if self.fp8 else self.step.filled_by.dtype

    def pages(self, name: str, keys: int, dim: int, packed: PackedFormat) -> Pages:
        token, dtype = ((1, packed.width), packed.dtype) if self.fp8 else ((dim,), self.dtype)
        return self.layer.pages(name, self.hidden, keys, token, dtype)

    def plain_pages(self, name: str, token: tuple[int, ...], page_size: int = PAGE_SIZE) -> Pages:
        """An entry for each token, which with `fp8` is e4m3 with a scale of 1."""
        dtype = checks.FP8 if self.fp8 else self.dtype
        return self.layer.pages(name, self.hidden, self.step.end, token, dtype, page_size)


class _NoGradient(torch.autograd.Function):
    """Without it, a backward pass would go round the attention and return wrong gradients."""

    @staticmethod
    def forward(context: Any, out: Tensor, *_: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError("keysieve's attention has no gradients; call disable(model) to train")


class Forward(ABC):
    """Stands in for the `forward` of one stock attention module, whose weights and submodules it uses."""

    stock_name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.bfloat16,)
    is_croppable: ClassVar[bool] = True
    needs_own_position_ids: ClassVar[bool] = False
    bypassed_weights: ClassVar[tuple[tuple[str, str], ...]] = ()  # a submodule's path, and a weight that we read

    def __init__(self, module: Any, index: int) -> None:
        self.module, self.index = module, index
        self.selections: Selections | None = None

    @classmethod
    @abstractmethod
    def check_config(cls, config: Any, fp8: bool) -> None: ...

    @abstractmethod
    def store(self, call: Call) -> Attend:
        """Caches the new tokens' keys."""

    def check_modules(self, loaded: bool) -> None:
        """Called by `enable`, and before each step, as a model can be adapted or moved in between.

        Until it is `loaded`, all its weights are on the meta device.
        """
        modules = dict(self.module.named_modules())
        for name, module in modules.items():
            kind, bypassed = type(module), name.rpartition(".")[2] in _BYPASSED
            # peft's wrapper hands us the active copy's attributes, unless its hooks choose a copy for each sequence.
            is_copy = kind.__name__ == "ModulesToSaveWrapper" and not module._forward_pre_hooks
            if bypassed and not is_copy and not kind.__module__.startswith("transformers.models."):
                raise UnsupportedType(f"layer {self.index}'s {name} is a {kind.__name__}; keysieve takes the stock one")
            variants = vars(module).get("lora_variant", {}).values()
            if any(type(variant).__name__.startswith("ALora") for variant in variants):
                raise UnsupportedType(f"layer {self.index}'s {name} has an activated LoRA; keysieve takes plain ones")
        # accelerate brings an offloaded weight back when its module is called, which a bypassed one never is.
        for path, weight in self.bypassed_weights:
            if loaded and path in modules and getattr(modules[path], weight).is_meta:
                raise UnsupportedValue(f"layer {self.index}'s {path} is offloaded; keysieve takes it on a device")

    def probe(self, sequences: int, dtype: torch.dtype, device: torch.device) -> None:  # noqa: B027
        """Checks that call the model's modules, and wait for the answer."""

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
        step = arguments.get("attention_mask")
        step = next(iter(step.values()), None) if isinstance(step, dict) else step
        if not isinstance(step, Step):
            raise RuntimeError("with keysieve enabled, attention runs only inside a call of the whole model")
        step = step.on(hidden_states.device)
        layer = PagedLayer(step.filled_by, self.is_croppable) if step.layers is None else step.layers[self.index]
        arguments["position_embeddings"] = position_embeddings
        with torch.no_grad():
            out, chosen = self._run(Call(hidden_states, step, layer, arguments))
        if self.selections is None or chosen is None:
            layer.stamp = None
        else:
            self._record(self.selections, layer, chosen)
        layer.advance(step.mask, hidden_states.shape[1])
        if torch.is_grad_enabled():
            out = _NoGradient.apply(out, hidden_states, *self.module.parameters())
        return self.outputs(out, chosen)

    @torch.compiler.disable(reason="record() keeps selections outside the graph, so it cannot take fullgraph=True")
    def _record(self, selections: Selections, layer: PagedLayer, chosen: Tensor) -> None:
        kept = chosen.clone() if layer.is_compileable else chosen  # the next replay of a graph overwrites its results
        layer.stamp = selections.add(self.index, int(layer.get_seq_length()), kept, layer.stamp)

    def _run(self, call: Call) -> tuple[Tensor, Tensor | None]:
        attend, outs, kept = self.store(call), [], []
        for part in call.step.parts():
            out, chosen = attend(part)
            outs.append(out)
            if chosen is not None and (self.selections is not None or self.passes_selection_on()):
                kept.append(chosen)
        return _joined(outs), _joined(kept) if kept else None


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def require(config: Any, name: str, value: int, when: str = "") -> None:
    if getattr(config, name) != value:
        raise UnsupportedValue(f"config.{name} is {getattr(config, name)}; keysieve takes {value}{when}")


def check_own_positions(step: Step, position_ids: Tensor | None) -> None:
    """For a stock model that takes from `position_ids` which keys a token sees."""
    if position_ids is not None:
        expect(
            (position_ids.to(step.mask.device) == step.positions) | (step.positions < 0),
            "position_ids do not count each sequence's real tokens from 0, as with packed sequences; "
            "with this model and release of transformers, keysieve takes only those",
        )
