"""What the replacements for the four families' attention have in common."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from keysieve.caches.index import IndexCache
from keysieve.errors import UnsupportedType, UnsupportedValue
from keysieve.formats.fp8_index import FP8_INDEX
from keysieve.formats.packed import PackedFormat
from keysieve.integrations.transformers.cache import PagedLayer, Pages
from keysieve.integrations.transformers.selections import Selections
from keysieve.integrations.transformers.step import Step
from keysieve.ops.select_tokens.api import select_tokens
from keysieve.results import Selection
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
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.bfloat16,)
    is_croppable: ClassVar[bool] = True
    needs_own_position_ids: ClassVar[bool] = False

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
        for name, module in self.module.named_modules():
            kind, bypassed = type(module), name.rpartition(".")[2] in _BYPASSED
            # peft's wrapper hands us the active copy's attributes, unless its hooks choose a copy for each sequence.
            is_copy = kind.__name__ == "ModulesToSaveWrapper" and not module._forward_pre_hooks
            if bypassed and not is_copy and not kind.__module__.startswith("transformers.models."):
                raise UnsupportedType(f"layer {self.index}'s {name} is a {kind.__name__}; keysieve takes the stock one")
            variants = vars(module).get("lora_variant", {}).values()
            if any(type(variant).__name__.startswith("ALora") for variant in variants):
                raise UnsupportedType(f"layer {self.index}'s {name} has an activated LoRA; keysieve takes plain ones")

    def check_step(self, step: Step, position_ids: Tensor | None) -> None:  # noqa: B027
        """Called before any layer stores anything."""

    def passes_selection_on(self) -> bool:
        return False

    def outputs(self, out: Tensor, chosen: Tensor | None) -> tuple[Tensor | None, ...]:
        return out, None

    def stock(self, name: str, *default: Any) -> Any:
        """A function from the model's own file."""
        return getattr(sys.modules[type(self.module).__module__], name, *default)

    def __call__(self, hidden_states: Tensor, *_: Any, **arguments: Any) -> tuple[Tensor | None, ...]:
        step = arguments.get("attention_mask")
        step = next(iter(step.values()), None) if isinstance(step, dict) else step
        if not isinstance(step, Step):
            raise RuntimeError("with keysieve enabled, attention runs only inside a call of the whole model")
        step = step.on(hidden_states.device)
        layer = PagedLayer(step.filled_by, self.is_croppable) if step.layers is None else step.layers[self.index]
        layer.is_updating = True
        with torch.no_grad():
            out, chosen = self._run(Call(hidden_states, step, layer, arguments))
        layer.mask, layer.is_initialized, layer.is_updating = step.mask, True, False
        stamp, layer.stamp = getattr(layer, "stamp", None), None  # a cache pickled by an earlier release has none
        if self.selections is not None and chosen is not None:
            layer.stamp = self.selections.add(self.index, step.start, chosen, stamp)
        if torch.is_grad_enabled():
            out = _NoGradient.apply(out, hidden_states, *self.module.parameters())
        return self.outputs(out, chosen)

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


def check_selectable(name: str, k: int, candidates: int) -> None:
    """A k beyond our limit is served while it takes every candidate."""
    if checks.MAX_K < k < candidates:
        takes = f"at most {checks.MAX_K}, unless the context is short enough to select all"
        raise UnsupportedValue(
            f"config.{name} is {k}, and there are {candidates} to select from; keysieve takes {takes}"
        )


def all_of(count: Tensor, k: int) -> Tensor:
    """The selection of the first `count` [...] items, as [..., k]."""
    every = torch.arange(k, dtype=torch.int32, device=count.device)
    return torch.where(every < count[..., None], every, -1)


def check_own_positions(step: Step, position_ids: Tensor | None) -> None:
    """For a stock model that takes from `position_ids` which keys a token sees."""
    if (
        position_ids is not None
        and ((position_ids.to(step.mask.device) != step.positions) & (step.positions >= 0)).any()
    ):
        raise UnsupportedValue(
            "position_ids do not count each sequence's real tokens from 0, as with packed sequences; "
            "with this model and release of transformers, keysieve takes only those"
        )


class TokenIndex:
    """The token indexer's cache for one call."""

    def __init__(self, call: Call, keys: Tensor, positions: Tensor, capacity: int) -> None:
        """Stores `keys` [sequences, n, dim] at `positions`."""
        self.pages, self.dtype = call.pages("index", capacity, keys.shape[2], FP8_INDEX), call.dtype
        self.cache = IndexCache(self.pages.buffer)
        self.cache.write(self.pages.slots(positions), keys.flatten(0, 1))

    @staticmethod
    def check_config(config: Any, fp8: bool) -> None:
        checks.integer("config.index_topk", config.index_topk, 1, limit=checks.MAX_KEYS)
        checks.integer("config.index_head_dim", config.index_head_dim, 1, limit=checks.MAX_HEAD_DIM)
        if fp8:
            require(config, "index_head_dim", FP8_INDEX.dim(), " with fp8=True")

    def select(self, q: Tensor, weights: Tensor, seen: Tensor, k: int) -> Tensor:
        """[sequences, tokens, k]. The models scale every score by one positive constant, which changes no ranking."""
        if k > checks.MAX_K:
            return all_of(seen, k)
        positions = torch.empty(*seen.shape, k, dtype=torch.int32, device=q.device)
        queries, out = q.flatten(0, 1).to(self.dtype), Selection(positions.flatten(0, 1))
        select_tokens(queries, weights.flatten(0, 1), self.cache, self.pages.batch(seen), k, out=out)
        return positions
