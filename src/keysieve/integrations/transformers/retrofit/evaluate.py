"""Dense attention, the indexers' keys, the best possible k keys and a window with sinks, side by side."""

import collections
import contextlib
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve.integrations.transformers.api import disable, enable
from keysieve.integrations.transformers.dense.decoder import Visit, decoder_of, full_layers, recipe_of, watching
from keysieve.integrations.transformers.dense.indexer import Recipe
from keysieve.integrations.transformers.dense.interface import causal_sdpa
from keysieve.integrations.transformers.retrofit.teacher import Teacher, with_teachers
from keysieve.integrations.transformers.retrofit.text import with_repeat

METHODS = DENSE, OURS, BEST, WINDOW = "dense", "keysieve", "best", "window"
SINKS = 4
_MOST_PREDICTED, _MASS_ROWS, _PASSAGE = 4096, 128, 192


class Quality(NamedTuple):
    """One method's. `mass_kept` is by layer, for those with an indexer."""

    perplexity: float
    copied: float
    mass_kept: dict[int, float]


class Report(NamedTuple):
    """The perplexity is that of tokens past k. A shuffled `passage` of so many tokens comes again after `distance`."""

    recipe: Recipe
    dense_layers: list[int]
    context: int
    windows: int
    passage: int
    distance: int
    methods: dict[str, Quality]


def _kept(method: str, teacher: Teacher, rows: Tensor, mass: Tensor, indexer: Any) -> Tensor:
    """[rows, tokens], the keys that a method selects, given the heads' mean weights."""
    recipe, tokens = indexer.recipe, len(teacher.k)
    if method == BEST:
        scores = mass
    elif method == WINDOW:
        key = torch.arange(tokens, device=rows.device)
        scores = torch.where(key < min(SINKS, recipe.k - 1), tokens, key).float().expand(len(rows), -1)
    else:
        scores = indexer.scores(teacher.hidden, teacher.cos, teacher.sin, rows)
        scores.masked_fill_(~recipe.is_ranked(rows, tokens), math.inf)
    return teacher.best(rows, scores, recipe.k)


def _masked(method: str, visit: Visit) -> Tensor:
    """The layer's output where each row attends to the keys of a method that has no kernel."""

    def attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        teacher, out = Teacher(visit.hidden[0], *visit.angles, q[0], k[0], v[0], scale), torch.empty_like(q)
        first = visit.module.indexer.recipe.k
        out[:, :first] = causal_sdpa(q[:, :first], k[:, :first], v[:, :first], scale)
        for rows in teacher.runs(torch.arange(first, q.shape[1])):
            logits = teacher.logits(rows)
            mass = logits.softmax(2).mean(1) if method == BEST else logits[:, 0]
            kept = _kept(method, teacher, rows, mass, visit.module.indexer)
            weights = logits.masked_fill_(~kept[:, None], -math.inf).softmax(2).unflatten(1, (k.shape[2], -1))
            out[0, rows] = torch.einsum("rght,tgd->rghd", weights, v[0].float()).flatten(1, 2).to(out.dtype)
        return out

    return visit.run(attention)


def _dense(masses: dict[tuple[str, int], list[float]] | None, visit: Visit) -> Tensor:
    """The layer's dense output. Any `masses` get what each other method would keep."""
    if masses is None:
        return visit.run(causal_sdpa)

    def note(teachers: list[Teacher]) -> None:
        (teacher,), indexer, found = teachers, visit.module.indexer, collections.defaultdict(list)
        every = torch.linspace(indexer.recipe.k, len(teacher.k) - 1, _MASS_ROWS).long().unique()
        for rows in teacher.runs(every, indexer.recipe.heads):
            mass = teacher.mass(rows)
            for method in METHODS[1:]:
                found[method].append((mass * _kept(method, teacher, rows, mass, indexer)).sum(1))
        for method, parts in found.items():
            masses[method, visit.layer].append(float(torch.cat(parts).mean()))

    return with_teachers(visit, note)


@contextlib.contextmanager
def _attending(method: str, model: Any, masses: dict[tuple[str, int], list[float]] | None = None) -> Iterator[None]:
    decoder = decoder_of(disable(model))
    if method == OURS:
        enable(model, prefill="sparse")
        try:
            yield
        finally:
            disable(model)
    else:
        visit = (lambda one: _dense(masses, one)) if method == DENSE else (lambda one: _masked(method, one))
        with watching(decoder, recipe_of(decoder).layers, visit):
            yield


def _predicted(model: Any, window: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The logits for the tokens at some positions, and those tokens."""
    window, tokens = window.to(model.device), tokens.to(model.device)
    logits = model(input_ids=window[None], logits_to_keep=tokens - 1, use_cache=False).logits[0]
    return logits.float(), window[tokens].to(logits.device)


@torch.no_grad()
def evaluate(model: Any, windows: Sequence[Tensor], progress: Callable[[], object]) -> Report:
    """`model` has indexers, and is left disabled. `progress` is called for each method and window."""
    decoder, context = decoder_of(model), len(windows[0])
    recipe, passage = recipe_of(decoder), min(_PASSAGE, context // 8)
    first, second = max(SINKS, context * 19 // 256), context - passage
    past_k = torch.linspace(recipe.k + 1, context - 1, _MOST_PREDICTED).long().unique()
    masses: dict[tuple[str, int], list[float]] = collections.defaultdict(list)
    methods = {}
    for method in METHODS:
        losses, copied = [], []
        for number, window in enumerate(windows):
            with _attending(method, model, masses):
                losses.append(float(torch.nn.functional.cross_entropy(*_predicted(model, window, past_k))))
            with _attending(method, model):
                repeating = with_repeat(window, first, second, passage, random.Random(number))
                logits, wanted = _predicted(model, repeating, torch.arange(second + 1, context))
                copied.append(float((logits.argmax(1) == wanted).float().mean()))
            progress()
        kept = {layer: statistics.mean(masses.get((method, layer), [1.0])) for layer in recipe.layers}
        methods[method] = Quality(math.exp(statistics.mean(losses)), statistics.mean(copied), kept)
    dense = [layer for layer in full_layers(decoder) if layer not in recipe.layers]
    return Report(recipe, dense, context, len(windows), passage, second - first, methods)
