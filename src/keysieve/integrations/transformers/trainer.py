"""What transformers' `Trainer`, and those built on it such as TRL's, need for a model that runs on keysieve.

No callback sees any of it, so a few of `Trainer`'s methods are wrapped. Nothing changes for other models.
"""

import copy
import functools
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import transformers
from torch import nn

from keysieve.errors import Unsupported, UnsupportedValue
from keysieve.integrations.transformers import teaching
from keysieve.integrations.transformers.columns import COLUMN, Collator
from keysieve.integrations.transformers.dense import adding
from keysieve.integrations.transformers.dense.decoder import RECIPE, decoder_of
from keysieve.integrations.transformers.patch import patches_of

_given_column: weakref.WeakSet[Any] = weakref.WeakSet()  # the trainers whose data set had one


@functools.cache
def follow_trainers(enable: Callable[..., object]) -> None:
    """`enable` is for their reference models."""
    if not transformers.utils.is_accelerate_available():  # then there is no `Trainer`
        return
    trainer = transformers.Trainer
    trainer.__new__ = _noting_column
    trainer._get_dataloader = _keeping_column(trainer._get_dataloader)
    trainer.get_batch_samples = teaching.counting(trainer.get_batch_samples)
    trainer.training_step = _replaying(teaching.teaching(trainer.training_step))
    trainer.log = teaching.logging(trainer.log)
    trainer.ref_model = _ReferenceModel(enable)


def _has_column(data: object) -> bool:
    return COLUMN in (getattr(data, "column_names", None) or ())


def _noting_column(kind: type, *arguments: Any, **options: Any) -> Any:
    """TRL prepares a data set before `Trainer.__init__` sees it."""
    trainer: Any = object.__new__(kind)
    if any(map(_has_column, [*arguments, options.get("train_dataset")])):
        _given_column.add(trainer)
    return trainer


def _keeping_column(get_dataloader: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_dataloader)
    def wrapped(trainer: Any, *arguments: Any, **options: Any) -> Any:
        if not patches_of(trainer.model):
            return get_dataloader(trainer, *arguments, **options)
        names = getattr(trainer.train_dataset, "column_names", None)
        if trainer in _given_column and names is not None and COLUMN not in names:
            got = f"{type(trainer).__name__} dropped the {COLUMN} column from its data set, as packing=True does"
            raise UnsupportedValue(f"{got}; keysieve takes padded batches, or padding_free=True")
        trainer._set_signature_columns_if_needed()
        trainer._signature_columns = list(dict.fromkeys([*trainer._signature_columns, COLUMN]))
        collator = trainer.data_collator
        trainer.data_collator = Collator(collator, getattr(trainer.args, "truncation_mode", None) == "keep_start")
        try:
            return get_dataloader(trainer, *arguments, **options)
        finally:
            trainer.data_collator = collator

    return wrapped


def _replaying(training_step: Callable[..., Any]) -> Callable[..., Any]:
    """A trainer may make its batch within the step, and hand the model only the columns that it knows."""

    @functools.wraps(training_step)
    def wrapped(trainer: Any, *arguments: Any, **options: Any) -> Any:
        if len(patches := patches_of(trainer.model)) != 1:
            return training_step(trainer, *arguments, **options)
        compute_loss = trainer.compute_loss

        def with_column(model: Any, inputs: Any, *others: Any, **keywords: Any) -> Any:
            if not isinstance(inputs, Mapping) or COLUMN not in inputs:
                return compute_loss(model, inputs, *others, **keywords)
            with patches[0].replaying(inputs[COLUMN]):
                return compute_loss(
                    model, {name: inputs[name] for name in inputs if name != COLUMN}, *others, **keywords
                )

        with teaching.replaced(trainer, "compute_loss", with_column):
            return training_step(trainer, *arguments, **options)

    return wrapped


class _ReferenceModel:
    """A trainer's `ref_model`, which TRL builds anew. It is enabled as it is assigned, before it is sharded or run."""

    def __init__(self, enable: Callable[..., object]) -> None:
        self._enable = enable

    def __get__(self, trainer: Any, _: type) -> Any:
        if trainer is not None and "ref_model" not in vars(trainer):
            raise AttributeError("ref_model")
        return self if trainer is None else vars(trainer)["ref_model"]

    def __delete__(self, trainer: Any) -> None:
        del vars(trainer)["ref_model"]

    def __set__(self, trainer: Any, model: object) -> None:
        vars(trainer)["ref_model"] = model
        patches = patches_of(getattr(trainer, "model", None))
        if not patches or not isinstance(model, nn.Module) or patches_of(model):
            return
        policy = patches[0]
        try:
            _give_same_indexers(model, policy.decoder)
            self._enable(
                model, fp8=policy.fp8, batch_invariant=policy.options.batch_invariant, prefill=policy.options.prefill
            )
        except Unsupported as error:
            logging.getLogger("keysieve").warning("the trainer's reference model stays stock: %s", error)


def _give_same_indexers(model: nn.Module, policy: Any) -> None:
    """A dense policy's checkpoint has none, so a reference model from the same one gets copies."""
    if not hasattr(policy, RECIPE) or hasattr(decoder := decoder_of(model), RECIPE):
        return
    if type(decoder) is type(policy) and decoder.config.name_or_path == policy.config.name_or_path:
        recipe, shapes = getattr(policy, RECIPE), adding.shapes_of(decoder)
        own = {layer: copy.deepcopy(policy.layers[layer].self_attn.indexer) for layer in recipe.layers}
        adding.attach(decoder, recipe, {layer: one.to(shapes[layer].device) for layer, one in own.items()})
