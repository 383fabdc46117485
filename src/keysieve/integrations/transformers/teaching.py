"""Adding the indexers' losses to a `Trainer`'s steps, and to its logs.

It may compute its loss past the model's `loss_function`, and only it knows the accumulated batch and any fp16 scale.
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from keysieve.integrations.transformers.losses import Losses

_calls: contextvars.ContextVar[list[Losses] | None] = contextvars.ContextVar("calls of a step", default=None)
_accumulated: weakref.WeakKeyDictionary[Any, Tensor | None] = weakref.WeakKeyDictionary()  # each trainer's tokens
# The first step that a trainer has not logged, and the sum of the indexers' losses since then.
_unlogged: weakref.WeakKeyDictionary[Any, tuple[int, Tensor]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def replaced(owner: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """A method of one object."""
    own = vars(owner).get(name)
    setattr(owner, name, function)
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


def leave_to_trainer(losses: Losses) -> None:
    """If the call is part of a trainer's step."""
    if (calls := _calls.get()) is not None:
        calls.append(losses)
        losses.is_added_by_trainer = True


def _real_tokens(batch: object) -> Tensor | None:
    """None where the step itself makes the tokens, as in GRPO."""
    if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), Tensor):
        return None
    mask = batch.get("attention_mask")
    return mask.count_nonzero() if isinstance(mask, Tensor) else torch.tensor(ids.numel(), device=ids.device)


def counting(get_batch_samples: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_batch_samples)
    def wrapped(trainer: Any, *arguments: Any, **options: Any) -> Any:
        batches, _ = found = get_batch_samples(trainer, *arguments, **options)
        counts = [count for count in map(_real_tokens, batches) if count is not None]
        _accumulated[trainer] = torch.stack(counts).sum() if counts and len(counts) == len(batches) else None
        return found

    return wrapped


def _parts(trainer: Any, own: Tensor | None, calls: list[Losses], device: torch.device) -> list[Tensor]:
    """Each token's part in the mean over the accumulated batch. If its tokens are not known, its lines weigh alike."""
    if own is None or (every := _accumulated.get(trainer)) is None:
        lines = sum(len(call.real) for call in calls) * trainer.current_gradient_accumulation_steps
        return [call.real / call.real.sum(1, keepdim=True).clamp(min=1) / lines for call in calls]
    every = every.to(device, torch.float32)
    if trainer.args.average_tokens_across_devices:  # the ranks' gradients are averaged too
        every = trainer.accelerator.reduce(every, "mean")
    share = own.to(device) / every / sum(call.real.sum().to(device) for call in calls)
    return [call.real.to(device) * share.nan_to_num(0.0, 0.0) for call in calls]


def teaching(training_step: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(training_step)
    def wrapped(trainer: Any, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Tensor:
        accelerator, own = trainer.accelerator, _real_tokens(inputs)
        backward = accelerator.backward
        calls: list[Losses] = []
        added: list[Tensor] = []

        def with_indexers(loss: Tensor, **keywords: Any) -> None:
            waiting = [call for call in calls if not call.ways]
            parts = _parts(trainer, own, waiting, loss.device) if waiting else []
            sums = [call.summed(call.for_trainer, part, loss.device) for call, part in zip(waiting, parts, strict=True)]
            terms = [call.weight * one for call, one in zip(waiting, sums, strict=True)]
            backward(sum(terms, loss), **keywords)
            added.extend(term.detach() for call, term in zip(waiting, terms, strict=True) if call.ways == {1})
            for one in sums:
                first, total = _unlogged.get(trainer, (trainer.state.global_step, 0))
                _unlogged[trainer] = first, total + one.detach()

        token = _calls.set(calls)
        try:
            with replaced(accelerator, "backward", with_indexers):
                return sum(added, training_step(trainer, model, inputs, *arguments, **options))
        finally:
            _calls.reset(token)

    return wrapped


def logging(log: Callable[..., None]) -> Callable[..., None]:
    """`indexer_loss` is the layers' sum, without `indexer_weight`, averaged over the steps and ranks as `loss` is."""

    @functools.wraps(log)
    def wrapped(trainer: Any, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        unlogged = _unlogged.pop(trainer, None) if "loss" in logs or "train_loss" in logs else None
        if unlogged is not None and "loss" in logs:
            steps = max(trainer.state.global_step - unlogged[0], 1)
            logs["indexer_loss"] = trainer.accelerator.reduce(unlogged[1], "mean").item() / steps
        log(trainer, logs, *arguments, **options)

    return wrapped
