"""The public functions."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import transformers
from torch import Tensor, nn

from keysieve.errors import UnsupportedType
from keysieve.integrations.transformers.dense import adding, saved
from keysieve.integrations.transformers.dense.decoder import RECIPE, decoder_of
from keysieve.integrations.transformers.dense.indexer import Recipe
from keysieve.integrations.transformers.dense.prefill import PREFILLS, Prefill
from keysieve.integrations.transformers.losses import STAGES, Stage
from keysieve.integrations.transformers.patch import FAMILIES, Options, _Patch, decoders_of, patches_of
from keysieve.integrations.transformers.selections import Selections
from keysieve.integrations.transformers.trainer import follow_trainers
from keysieve.integrations.transformers.trial import difference
from keysieve.integrations.transformers.versions import NEWEST, is_tested
from keysieve.runtime import checks

Model = TypeVar("Model", bound=nn.Module)


def enable(
    model: Model,
    *,
    fp8: bool = False,
    batch_invariant: bool = False,
    indexer_loss: Stage | None = None,
    indexer_weight: float = 1.0,
    prefill: Prefill = "sparse",
) -> Model:
    """Runs the model's indexers and attention on keysieve, with the same weights and `state_dict`. Returns `model`.

    Args:
        model: one of transformers' DeepSeek-V3.2 and V4, GLM-5 and 5.3-Flash, MiniMax-M3, Qwen3.8-Flash-Next,
            Hunyuan-4 or A.X-K2, with or without a head; or a dense model after `add_indexers`.
        fp8: cache keys in the FP8 layouts that serving engines use, instead of the model's dtype. It has no gradients.
        batch_invariant: give a token's attention the same bits in any batch, in a prompt, decoding or training.
        indexer_loss: in training, teach the indexers too: over their selections with "sparse", or with "warm-up" over
            all keys, to all of which the model then attends.
        indexer_weight: multiplies the sum of the layers' indexer losses, unless you add them to a loss yourself.
        prefill: for a dense model with indexers, as in `load_indexers`.
    """
    tested = is_tested(transformers.__version__)
    for name, value in (("fp8", fp8), ("batch_invariant", batch_invariant)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} is a {type(value).__name__}; it takes a bool")
    if indexer_loss is not None and not (isinstance(indexer_loss, str) and indexer_loss in STAGES):
        raise ValueError(f"indexer_loss is {indexer_loss!r}; it takes None, {' or '.join(map(repr, STAGES))}")
    checks.number("indexer_weight", indexer_weight)
    _check_prefill(prefill)
    decoders = decoders_of(model)
    if not decoders:
        takes = ", ".join(sorted(name for family in FAMILIES.values() for name in family.model_types))
        got, others = f"model is a {type(model).__name__}", ", or a dense model after add_indexers()"
        raise UnsupportedType(
            f"{got}; it takes transformers' own classes for one of these model_types: {takes}{others}"
        )
    for decoder in () if tested else decoders:
        if not hasattr(decoder, RECIPE):  # or it was compared with the stock one as it got its indexers
            _try_release(decoder)
    options = Options(batch_invariant, indexer_loss, float(indexer_weight), prefill)
    patches = [_Patch(decoder, fp8, _generators(model, decoder), options) for decoder in decoders]
    follow_trainers(enable)
    disable(model)
    for patch in patches:
        patch.apply()
    return model


def add_indexers(
    model: Model,
    *,
    k: int = 2048,
    first: int | None = None,
    local: int | None = None,
    heads: int | None = None,
    dim: int = 128,
    dense_layers: Collection[int] = (),
) -> Model:
    """Gives a dense model untrained indexers, so that `enable` takes it. Returns `model`.

    Args:
        model: a decoder with grouped-query attention and RoPE, with or without a head. It is run on a few tokens.
        k: the keys that a row attends to.
        first, local: those among them that are always its first and its newest. By default 4, and an eighth of k.
        heads, dim: the indexers'. By default they have as many heads as attention, up to 16.
        dense_layers: those that get none, and attend to every key. Layers with a sliding window stay as they are.
    """
    checks.integer("k", k, 1, limit=checks.MAX_K)
    decoder = decoder_of(model)
    shapes = adding.shapes_of(decoder)
    if heads is None:
        heads = min(adding.MOST_DEFAULT_HEADS, *(shape.heads for shape in shapes.values()))
    forced = min(4, k // 4) if first is None else first, k // 8 if local is None else local
    recipe = Recipe(k, *forced, heads, dim, adding.sparse_layers(shapes, dense_layers))
    adding.attach(decoder, recipe, adding.new_indexers(recipe, shapes))
    return model


def save_indexers(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the indexers that `add_indexers` or `load_indexers` gave the model, and none of its own weights."""
    saved.write(decoder_of(model), folder)


def load_indexers(model: Model, folder: str | os.PathLike[str], *, prefill: Prefill = "dense") -> Model:
    """Gives the model the indexers that were trained on it, and enables them. Returns `model`.

    Args:
        prefill: with "sparse", every row past k is. With "dense", a sequence that gets more than 32 real tokens in
            one call attends to every key in that call. Decoding and drafts are sparse either way.
    """
    _check_prefill(prefill)
    decoder, found = decoder_of(model), saved.read(folder)
    saved.check_base(found, decoder)
    adding.attach(decoder, found.recipe, saved.indexers_of(found, adding.shapes_of(decoder)))
    try:
        return enable(model, prefill=prefill)
    except Exception:
        adding.detach(decoder)
        raise


def disable(model: Model) -> Model:
    """Restores the stock attention, if `enable` replaced it. Returns `model`."""
    for patch in patches_of(model):
        patch.remove()
    return model


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[Mapping[int, Tensor]]:
    """Collects what the model selects inside the `with` block, by the index of each layer that has a selection.

    Each value is int32 [sequences, tokens, k], ascending and then -1, and counts positions without the padding.
    For DeepSeek-V4 they name compressed entries, and where index keys are pooled, pools. For MiniMax-M3 they name
    blocks, as [sequences, tokens, kv_heads, k].
    """
    forwards, selections = _one_patch(model, "record").forwards, Selections()
    if forwards[0].selections is not None:
        raise ValueError("model is being recorded already")
    for forward in forwards:
        forward.selections = selections
    try:
        yield selections
    finally:
        for forward in forwards:
            forward.selections = None


@contextlib.contextmanager
def replay(model: nn.Module, selections: Mapping[int, Tensor] | Tensor) -> Iterator[None]:
    """Calls inside the `with` block attend to `selections`, and so does their backward pass, wherever it runs.

    Args:
        selections: as `record` gives them, on any device, in any order and with any k. Their tokens line up with the
            input's, cached ones and padding included. A layer that is left out selects as usual.
            Or a column, as `pad_selections` gives it, which a call also takes as `selections=`.
    """
    with _one_patch(model, "replay").replaying(selections):
        yield


def indexer_losses(model: nn.Module) -> dict[int, Tensor]:
    """The latest call's, by layer: each indexer's mean over the real tokens, to log or to add to a loss of your own.

    A backward pass through the model's output teaches the indexers either way, and once.
    """
    losses = _one_patch(model, "indexer_losses").latest_losses().means()
    if not losses:
        takes = "it takes enable(indexer_loss=...), and then a call in training mode, with gradients"
        raise ValueError(f"model's latest call had no indexer's loss; {takes}")
    return losses


def _check_prefill(prefill: object) -> None:
    if not (isinstance(prefill, str) and prefill in PREFILLS):
        raise ValueError(f"prefill is {prefill!r}; it takes {' or '.join(map(repr, PREFILLS))}")


def _try_release(decoder: nn.Module) -> None:
    """We restate how a layer's parts fit together, and a new release may fit them otherwise."""
    got = f"transformers is {transformers.__version__}, and a small {type(decoder).__name__}"
    takes = "keysieve was tested up to transformers {}.{}, so install that or a newer keysieve".format(*NEWEST)
    try:
        found = difference(decoder, lambda small: _Patch(small, False, (), Options()).apply())
    except Exception as cause:
        raise RuntimeError(f"{got} could not be compared with the stock one ({cause!r}); {takes}") from cause
    if found is not None:
        raise RuntimeError(f"{got} does not match the stock one: {found}; {takes}")


def _generators(model: nn.Module, decoder: nn.Module) -> list[Any]:
    """The modules that `generate` with this decoder."""
    kind = transformers.GenerationMixin
    return [module for module in model.modules() if isinstance(module, kind) and decoder in module.modules()]


def _one_patch(model: object, function: str) -> _Patch:
    patches = patches_of(model)
    if len(patches) != 1:
        raise ValueError(
            f"model has {len(patches)} decoders with keysieve enabled; {function} takes one, after enable()"
        )
    return patches[0]
