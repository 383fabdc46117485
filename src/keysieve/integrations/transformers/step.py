"""One call of the decoder: what is refused, and what its layers need to know in place of a mask."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve.errors import UnsupportedValue
from keysieve.integrations.transformers.cache import Format, PagedLayer, StaticPagedLayer
from keysieve.integrations.transformers.losses import Losses, Stage
from keysieve.runtime import checks
from keysieve.runtime.device import is_capturing
from keysieve.runtime.sizes import ceil_div

_ROWS_AT_ONCE = 2048
_OTHER_PADDING = "attention_mask differs from the one that the cache was filled under; keysieve drops padding"


class Packing(NamedTuple):
    sequences: Tensor  # [batch, tokens], each token's sequence, counted through all the lines
    lengths: list[int]  # their real tokens

    def pages(self, tokens_per_page: int, device: torch.device) -> tuple[int, Tensor]:
        """Each sequence starts a page, as in a server, so it gets the same kernels. Returns their count and table."""
        counts = torch.tensor([ceil_div(length, tokens_per_page) for length in self.lengths], device="cpu")
        table = (counts.cumsum(0) - counts)[:, None] + torch.arange(int(counts.max()), device="cpu")
        return int(counts.sum()), table.to(device, torch.int32)


@dataclass(frozen=True)
class Step:
    """A token's position counts the real tokens before it in its sequence.

    It holds all that the layers depend on, since a checkpointed layer runs again in the backward pass.
    """

    mask: Tensor  # [batch, tokens so far, or all that a static cache holds], False for padding
    before: Tensor  # [batch, 1], the real tokens of earlier calls; if packed, each token's position less its rank
    positions: Tensor  # [batch, new tokens], -1 for padding
    filled_by: Format
    continues: bool = False  # whether the cache holds tokens, or in a graph may
    layers: dict[int, PagedLayer] | None = None
    packing: Packing | None = None
    batch_invariant: bool = False
    may_be_dense: bool = False  # whether prompts are, and so a replayed row without keys
    prompts: Tensor | bool = False  # the rows that then attend to every key, as dense/prefill.py finds them
    is_plain: bool = False  # whether it is known that each line is a whole sequence, with no padding
    why_no_gradients: str | None = None
    is_training: bool = False  # in training mode, with gradients
    stage: Stage | None = None  # of the indexer's loss
    losses: Losses | None = None
    replayed: dict[int, Tensor] = field(default_factory=dict)
    done: set[int] = field(default_factory=set)  # the layers that have run once
    _made: dict[Any, Tensor] = field(default_factory=dict, init=False)  # torch.compile cannot trace a `cached_property`

    def once(self, name: Any, make: Callable[[], Tensor]) -> Tensor:
        """What all layers need alike. The first must ask for it outside any checkpoint."""
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    @property
    def seen(self) -> Tensor:
        """[batch, new tokens], the keys up to each token's own."""
        return self.once("seen", lambda: self.positions + 1)

    @property
    def end(self) -> int:
        """No sequence has more tokens."""
        return self.mask.shape[1] if self.packing is None else max(self.packing.lengths)

    def sequences(self, part: slice | None = None) -> Tensor | None:
        if self.packing is None:
            return None
        return self.packing.sequences[:, part or slice(None)].to(self.positions.device)

    def packed(self, packing: Packing) -> "Step":
        """So far a token's position is its rank among the real ones of its line."""
        real, every = self.positions >= 0, packing.sequences.flatten()
        earlier = (real.cumsum(1, dtype=torch.int32) - real.int()).flatten()
        before = -earlier[torch.searchsorted(every, every)].view(real.shape)
        return replace(self, packing=packing, positions=torch.where(real, self.positions + before, -1), before=before)

    @property
    def real_first(self) -> Tensor:
        """[sequences, new tokens], the order that moves the padding after the real tokens."""
        return self.once(
            "order", lambda: (self.positions >= 0).to(torch.uint8).argsort(dim=1, descending=True, stable=True)
        )

    def on(self, device: torch.device) -> "Step":
        if device == self.positions.device:
            return self
        return replace(self, before=self.before.to(device), positions=self.positions.to(device))

    def parts(self) -> list[slice]:
        """Runs of the new tokens, whose queries take little memory. Training keeps all of those anyway."""
        sequences, tokens = self.positions.shape
        span = tokens if self.is_training else max(1, _ROWS_AT_ONCE // sequences)
        return [slice(first, first + span) for first in range(0, tokens, span)]


def in_graph(like: Tensor) -> bool:
    return torch.compiler.is_compiling() or is_capturing(like)


def expect(holds: Tensor, message: str, error: type[Exception] = UnsupportedValue) -> None:
    """A check of values, which must all be true. A graph cannot wait for them, so there it asserts on the device."""
    if in_graph(holds):
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise error(message)


def setting(decoder: Any, arguments: dict[str, Any], name: str) -> Any:
    """An argument of the call, or its default from the configuration."""
    return getattr(decoder.config, name, None) if arguments.get(name) is None else arguments[name]


def check_call(decoder: Any, arguments: dict[str, Any]) -> None:
    if decoder.training and getattr(decoder.config, "attention_dropout", 0):
        raise UnsupportedValue("the model is in training mode with attention_dropout; keysieve drops nothing")
    if setting(decoder, arguments, "output_attentions"):
        raise UnsupportedValue(
            "output_attentions is set, but keysieve forms no attention weights; record() gives the keys"
        )
    if setting(decoder, arguments, "is_causal") is False:
        raise UnsupportedValue("is_causal is False; keysieve takes causal attention")
    mask = arguments.get("attention_mask")
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        got = f"{mask.dim()}-D" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise UnsupportedValue(f"attention_mask is {got}; keysieve takes a 2-D padding mask, and no custom mask")


def step_of(inputs: Tensor, mask: Tensor | None, layer: PagedLayer | None, filled_by: Format) -> Step:
    """`inputs` is [sequences, new tokens, ...], and `layer` any one of the cache's."""
    sequences, tokens = inputs.shape[:2]
    if not sequences or not tokens:
        raise ValueError(f"the input has {sequences} sequences of {tokens} tokens; it takes at least one of each")
    history = None if layer is None or layer.mask is None else layer.mask.to(inputs.device)
    if history is not None and len(history) != sequences:
        raise ValueError(f"the input has {sequences} sequences, but the cache has {len(history)}")
    if mask is not None:
        mask = (mask != 0).to(inputs.device)
    if isinstance(layer, StaticPagedLayer):
        mask, past, new = _static_masks(inputs, mask, layer)
    else:
        mask, past, new = _growing_masks(inputs, mask, history)
    before = past.sum(1, keepdim=True, dtype=torch.int32)
    positions = torch.where(new, before + new.cumsum(1, dtype=torch.int32) - 1, -1)
    if isinstance(layer, StaticPagedLayer) and in_graph(inputs):
        return Step(mask, before, positions, filled_by, continues=len(layer.tensors) > 0)
    return Step(mask, before, positions, filled_by, continues=layer is not None and bool(layer.get_seq_length() > 0))


def _growing_masks(inputs: Tensor, mask: Tensor | None, history: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The whole mask, that of the cached tokens, and that of the new."""
    start = 0 if history is None else history.shape[1]
    shape = (len(inputs), start + inputs.shape[1])
    checks.integer("the context's length", shape[1], 1, limit=checks.MAX_KEYS)
    if mask is None:
        mask = inputs.new_ones(shape, dtype=torch.bool)
    elif mask.shape != shape:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}; it takes {list(shape)}, the cached tokens too")
    if history is not None:
        expect(mask[:, :start] == history, _OTHER_PADDING)
    return mask, mask[:, :start], mask[:, start:]


def _static_masks(inputs: Tensor, mask: Tensor | None, layer: StaticPagedLayer) -> tuple[Tensor, Tensor, Tensor]:
    """The same where only the device knows the length. The mask may go on past the new tokens."""
    (sequences, tokens), room, start = inputs.shape[:2], layer.max_cache_len, layer.length.to(inputs.device)
    expect(start + tokens <= room, "the tokens do not fit in the static cache's max_cache_len", ValueError)
    if mask is None:
        mask = inputs.new_ones((sequences, room), dtype=torch.bool)
    elif len(mask) != sequences:
        raise ValueError(f"attention_mask has {len(mask)} lines; it takes one for each of {sequences} sequences")
    else:
        expect(
            start + tokens <= mask.shape[1], "attention_mask is too short; it takes the cached tokens too", ValueError
        )
        mask = torch.nn.functional.pad(mask, (0, room - mask.shape[1]))
    cached = torch.arange(room, device=inputs.device) < start
    expect((mask == layer.mask.to(inputs.device)) | ~cached, _OTHER_PADDING)
    return mask, mask & cached, mask[:, (start + torch.arange(tokens, device=inputs.device)).clamp(max=room - 1)]
