"""The indexers' losses of one call, and the ways in which a backward pass reaches them.

The indexers' inputs are detached, so the model's own loss leads to none of their weights. A backward pass gets to a
layer's loss by the first of these that it has:

1. The caller put it into a loss: the model's own, or one made with `indexer_losses`.
2. A `Trainer` added it, with its share of the accumulated batch (teaching.py).
3. The pass goes through the decoder's output, to which the losses are tied by a zero.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from keysieve.runtime.refusal import refusal

Stage = Literal["sparse", "warm-up"]
STAGES = ("sparse", "warm-up")
_ASKED = "the indexer's loss was asked for, but"
_ADD_IT = "give the model labels and use its loss, or add indexer_losses(model) to your own"
NOT_TRAINING = f"{_ASKED} the model is in eval mode; call model.train(), or enable(model) without indexer_loss"
_FROZEN = (
    f"{_ASKED} every indexer is frozen; with peft, put them in target_modules or modules_to_save, "
    "or call enable(model) without indexer_loss"
)


class _Junction(torch.autograd.Function):
    """Gives a layer's losses [batch, tokens] to the caller and to a trainer, and a zero. One of them teaches."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, by_default: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.by_default, ctx.way = by_default, None
        return rows.clone(), rows.clone(), rows.new_full((), -0.0)

    @staticmethod
    def backward(ctx: Any, by_caller: Tensor | None, by_trainer: Tensor | None, _: Tensor | None) -> Any:
        ways = (by_caller, by_trainer, ctx.by_default)
        way = next((number for number, gradient in enumerate(ways) if gradient is not None), None)
        if way is None:
            raise RuntimeError(f"{_ASKED} in fp16 it needs the loss' scale; {_ADD_IT}")
        if ctx.way not in (None, way):
            raise RuntimeError("an earlier backward pass taught the indexers from this call; use one loss for both")
        ctx.way = way
        return ways[way], None


class Losses:
    """Each layer's loss for each token of one call."""

    is_added_by_trainer = False

    def __init__(self, real: Tensor | None = None, sequences: Tensor | None = None, weight: float = 1.0) -> None:
        """`real` [batch, tokens] is False for padding. `sequences` numbers each token's, where they are packed."""
        self.real = torch.zeros(0, 0, dtype=torch.bool, device="cpu") if real is None else real
        self.weight, self._sequences, self._is_output_reached = weight, sequences, False
        self._raw: dict[int, Tensor] = {}
        self.for_caller: dict[int, Tensor] = {}
        self.for_trainer: dict[int, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model starts without the graph."""
        return Losses, ()

    def keep(self, layer: int, rows: Tensor) -> None:
        """A checkpointed layer's second run computes them again, but the first one's are in the graph."""
        self._raw.setdefault(layer, rows.view(self.real.shape))

    def watching(self, layer: int, out: Tensor, is_gathered_late: bool) -> Tensor:
        """A layer's output. FSDP gathers its weights for the backward pass only when a gradient reaches that."""
        if is_gathered_late and layer in self._raw and not out.requires_grad:
            out = out + 0 * self._raw[layer].sum()
        if out.requires_grad:
            out.register_hook(self._check_reached)
        return out

    def _check_reached(self, _: Tensor) -> None:
        """For a loss that comes from inside the model, as a hook's may."""
        if not self._is_output_reached and not any(map(torch._C._will_engine_execute_node, self._junctions())):
            raise RuntimeError(f"{_ASKED} is not in this loss; {_ADD_IT}")

    def _junctions(self) -> list[Any]:
        return [rows.grad_fn for rows in self.for_caller.values() if rows.grad_fn is not None]

    def close(self, may_be_scaled: bool) -> Callable[[Tensor], Tensor]:
        """Ends the call. Returns what ties one of the decoder's outputs to the losses."""
        by_default, zeros = self.weight * self.by_tokens(), []
        for layer, rows in self._raw.items():
            both = _Junction.apply(rows, None if may_be_scaled else by_default.to(rows.device))
            self.for_caller[layer], self.for_trainer[layer], zero = both
            zeros.append(zero.to(self.real.device))
        zero = torch.stack(zeros).sum() if self._junctions() else refusal(_FROZEN, [], self.real.device)

        def tied(output: Tensor) -> Tensor:
            output = output + zero.to(output.device)
            output.register_hook(lambda _: setattr(self, "_is_output_reached", True))
            return output

        return tied

    @property
    def ways(self) -> set[int]:
        """Those that backward passes have taken so far, from 0 in the order of this module's list."""
        return {junction.way for junction in self._junctions()} - {None}

    def by_tokens(self) -> Tensor:
        """Each token's part in the mean over the real ones."""
        return self.real / self.real.sum().clamp(min=1)

    def by_sequences(self, counts: Tensor) -> Tensor:
        """The same where each sequence has its own mean, which weighs the sum of its `counts` [batch, tokens]."""
        lines = torch.arange(len(self.real), device=self.real.device)[:, None].expand(self.real.shape)
        sequences = lines if self._sequences is None else self._sequences

        def sums(values: Tensor) -> Tensor:
            every = sequences.new_zeros(sequences.numel())
            return every.index_add_(0, sequences.flatten(), values.flatten().to(every))[sequences]

        return self.real * sums(counts) / sums(self.real).clamp(min=1)

    def means(self) -> dict[int, Tensor]:
        parts = self.by_tokens()
        return {layer: (rows * parts.to(rows.device)).sum() for layer, rows in self.for_caller.items()}

    def summed(self, by_layer: dict[int, Tensor], parts: Tensor, device: torch.device) -> Tensor:
        return torch.stack([(rows * parts.to(rows.device)).sum().to(device) for rows in by_layer.values()]).sum()

    def total(self, parts: Tensor, device: torch.device) -> Tensor:
        return self.weight * self.summed(self.for_caller, parts, device)


class WithIndexerLoss:
    """Stands in for a model's `loss_function`. Wrappers such as peft's skip the model's hooks, but not that."""

    def __init__(self, stock: Callable[..., Tensor], latest: Callable[[], Losses]) -> None:
        self.stock, self._latest = stock, latest

    def __call__(self, logits: Tensor, labels: Tensor, *others: Any, **options: Any) -> Tensor:
        loss, losses = self.stock(logits, labels, *others, **options), self._latest()
        if not losses.for_caller or losses.is_added_by_trainer:
            return loss
        if (items := options.get("num_items_in_batch")) is None:
            return loss + losses.total(losses.by_tokens(), loss.device)
        # Of an accumulated batch we know only its labels. A sequence's share of those is the same however it is split.
        shifted = labels[..., 1:] if options.get("shift_labels") is None else options["shift_labels"]
        counts = (shifted != options.get("ignore_index", -100)).reshape(len(losses.real), -1)
        counts = torch.nn.functional.pad(counts, (losses.real.shape[1] - counts.shape[1], 0))
        total = losses.total(losses.by_sequences(counts), loss.device)
        return loss + total / torch.as_tensor(items, device=loss.device).clamp(min=1).sum()
