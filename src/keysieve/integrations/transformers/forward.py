"""What the replacements for the four families' attention have in common."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from keysieve.caches.index import IndexCache
from keysieve.errors import UnsupportedValue
from keysieve.formats.fp8_index import FP8_INDEX
from keysieve.formats.packed import PackedFormat
from keysieve.integrations.transformers.cache import PagedLayer, Pages
from keysieve.integrations.transformers.selections import Selections
from keysieve.integrations.transformers.step import Step
from keysieve.ops.select_tokens.api import select_tokens
from keysieve.results import Selection
from keysieve.runtime import checks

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

    def check_weights(self) -> None:  # noqa: B027
        """Called before each step."""

    def passes_selection_on(self) -> bool:
        return False

    def outputs(self, out: Tensor, chosen: Tensor | None) -> tuple[Tensor | None, ...]:
        return out, None

    def stock(self, name: str) -> Any:
        """A function from the model's own file."""
        return getattr(sys.modules[type(self.module).__module__], name)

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
        if self.selections is not None and chosen is not None:
            self.selections.add(self.index, step.start, chosen)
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


class TokenIndex:
    """The token indexer's cache for one call."""

    def __init__(self, call: Call, keys: Tensor, positions: Tensor, capacity: int) -> None:
        """Stores `keys` [sequences, n, dim] at `positions`."""
        self.pages, self.dtype = call.pages("index", capacity, keys.shape[2], FP8_INDEX), call.dtype
        self.cache = IndexCache(self.pages.buffer)
        self.cache.write(self.pages.slots(positions), keys.flatten(0, 1))

    @staticmethod
    def check_config(config: Any, fp8: bool) -> None:
        checks.integer("config.index_topk", config.index_topk, 1, limit=checks.MAX_K)
        checks.integer("config.index_head_dim", config.index_head_dim, 1, limit=checks.MAX_HEAD_DIM)
        if fp8:
            require(config, "index_head_dim", FP8_INDEX.dim(), " with fp8=True")

    def select(self, q: Tensor, weights: Tensor, seen: Tensor, k: int) -> Tensor:
        """[sequences, tokens, k]. The models scale every score by one positive constant, which changes no ranking."""
        positions = torch.empty(*seen.shape, k, dtype=torch.int32, device=q.device)
        queries, out = q.flatten(0, 1).to(self.dtype), Selection(positions.flatten(0, 1))
        select_tokens(queries, weights.flatten(0, 1), self.cache, self.pages.batch(seen), k, out=out)
        return positions
