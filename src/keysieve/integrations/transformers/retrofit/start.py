"""An indexer's first weights, in closed form from its layer's own.

Each index head copies an attention head h, and scores relu(logit_h - lse_h + c): how far the logarithm of its weight
is above -c. The index key has room for only some of the KV heads' pairs of dims, so it takes those that most raise the
logits of attended keys over the others'. Its last pair is a constant, against which a query holds its threshold.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from keysieve.integrations.transformers.dense.decoder import Visit
from keysieve.integrations.transformers.dense.indexer import UNROTATED, Indexer, Recipe
from keysieve.integrations.transformers.retrofit.rotation import Rotation, heads_of, rotation_of
from keysieve.integrations.transformers.retrofit.teacher import Teacher, divergences

_ROWS = 1536  # of all sequences, whose attention is looked at
_CONSTANT = 4.0  # of the keys, whose other dims have a variance of 1
_FLOOR = 16  # a head counts the keys that have over 1 / (_FLOOR · k) of its weight
_REPEAT_STEP = 1.5  # between the values of c, where several index heads copy one head
_EXACT, _LOOSE = 1e-4, 0.3  # ridges, for copies and for thresholds
_LEAST_VARIANCE = 0.3  # of an input, as a share of the mean


class Start(NamedTuple):
    """An fp32 indexer for inputs that are standardised, as (hidden - mean) / spread. That conditions its training."""

    indexer: Indexer
    mean: Tensor
    spread: Tensor
    most_kept: float  # the mass that the layer's best k keys hold

    def inputs(self, hidden: Tensor) -> Tensor:
        return (hidden.float() - self.mean) / self.spread

    def folded(self) -> dict[str, Tensor]:
        """The state of the same indexer for plain inputs."""
        state = self.indexer.state_dict()
        for name, _ in self.indexer.named_children():
            state[f"{name}.weight"] = weight = state[f"{name}.weight"] / self.spread
            state[f"{name}.bias"] = state[f"{name}.bias"] - weight @ self.mean
        return state


def _regressed(inputs: Tensor, targets: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The weight [m, n] and the bias [m] that best take `inputs` [samples, n] to `targets` [samples, m]."""
    centred = inputs - inputs.mean(0)
    gram = (centred.T @ centred).double()
    gram.diagonal().add_(ridge * gram.diagonal().mean())
    weight = torch.linalg.solve(gram, (centred.T @ targets).double()).T.float()
    return weight, targets.mean(0) - weight @ inputs.mean(0)


def _samples(teachers: Sequence[Teacher], recipe: Recipe) -> Iterator[tuple[Teacher, Tensor]]:
    for teacher in teachers:
        rows = torch.linspace(recipe.k, len(teacher.q) - 1, max(1, _ROWS // len(teachers)), device="cpu").long()
        yield from ((teacher, some) for some in teacher.runs(rows.unique(), recipe.heads))


def _importance(teachers: Sequence[Teacher], recipe: Recipe) -> tuple[Tensor, Tensor, float]:
    """Each head's mass on ranked keys, what each of its dims adds to their logits, and the best k keys' mass."""
    masses, gains, kept = [], [], []
    for teacher, rows in _samples(teachers, recipe):
        weights, ranked = teacher.logits(rows).softmax(2), recipe.is_ranked(rows, len(teacher.k))[:, None]
        kept.append(weights.mean(1).topk(recipe.k).values.sum(1))
        mass = weights.mul_(ranked).sum(2, keepdim=True)
        surplus = (weights - mass * ranked / ranked.sum(2, keepdim=True)).unflatten(1, (teacher.k.shape[1], -1))
        attended = torch.einsum("rght,tgd->rghd", surplus, teacher.k.float()).flatten(1, 2)
        masses.append(mass.sum((0, 2)))
        gains.append((attended * teacher.q[rows]).sum(0))
    return torch.stack(masses).sum(0), torch.stack(gains).sum(0), float(torch.cat(kept).mean())


def _copy(start: Start, visit: Visit, scale: float, heads: Tensor, gains: Tensor, rotation: Rotation) -> None:
    """Makes each index head's logits those of one of `heads`, as far as the key has room."""
    indexer, (recipe, like) = start.indexer, (start.indexer.recipe, visit.angles[0])
    each = [heads_of(visit, hidden, like.new_ones(()), like.new_zeros(())) for hidden in visit.hidden]
    kv_heads, room = each[0][1].shape[1], recipe.dim // 2
    groups = heads // (len(gains) // kv_heads)
    worth = gains.new_zeros(kv_heads, len(rotation.pairs)).index_add_(0, groups, gains[heads][:, rotation.pairs].sum(2))
    best = worth.flatten().topk(min(room - 1, worth.numel())).indices
    group, pair = best // worth.shape[1], best % worth.shape[1]
    dims = rotation.pairs[pair].T
    indexer.columns.fill_(UNROTATED)[: len(best)] = rotation.columns[pair]

    inputs, keys = start.inputs(visit.hidden.flatten(0, 1)), torch.cat([k[:, group, dims] for _, k in each])
    queries = torch.cat([q[:, heads][:, :, dims] for q, _ in each]).mul_((group == groups[:, None])[:, None])
    size = keys.square().mean().sqrt().clamp(min=torch.finfo().tiny)
    for linear, targets in ((indexer.wk, keys / size), (indexer.wq, queries.mul_(size * scale))):
        weight, bias = _regressed(inputs, targets.flatten(1), _EXACT)
        linear.weight.zero_().view(-1, room, inputs.shape[1])[:, : len(best)] = weight.unflatten(0, (-1, len(best)))
        linear.bias.zero_().view(-1, room)[:, : len(best)] = bias.view(-1, len(best))
    indexer.wk.bias[room - 1] = _CONSTANT


def _set_thresholds(start: Start, teachers: Sequence[Teacher], heads: Tensor, floors: Tensor) -> None:
    """A head's threshold stands for its lse, and for the dims that were left out, at the keys that it attends to."""
    indexer, inputs, offsets = start.indexer, [], []
    for teacher, rows in _samples(teachers, indexer.recipe):
        hidden, ranked = start.inputs(teacher.hidden), indexer.recipe.is_ranked(rows, len(teacher.k))[:, None]
        q, _ = indexer.queries(hidden[rows], teacher.cos[rows], teacher.sin[rows])
        ours, logits = q @ indexer.keys(hidden, teacher.cos, teacher.sin).T, teacher.logits(rows)[:, heads]
        attended = logits.masked_fill(~ranked, -math.inf).softmax(2)
        offsets.append((attended * (logits.log_softmax(2) - ours).where(ranked, 0)).sum(2) + floors)
        inputs.append(hidden[rows])
    weight, bias = _regressed(torch.cat(inputs), torch.cat(offsets) / _CONSTANT, _LOOSE)
    constant = slice(indexer.recipe.dim // 2 - 1, None, indexer.recipe.dim)
    indexer.wq.weight[constant], indexer.wq.bias[constant] = weight, bias


def _set_temperature(start: Start, teachers: Sequence[Teacher]) -> None:
    """It changes no ranking. But training would mend a wrong one by moving the thresholds, and so lose keys."""
    indexer, factors = start.indexer, 2 ** torch.linspace(-7, 1, 17, device=start.mean.device)
    nn.init.zeros_(indexer.weights_proj.weight)
    nn.init.constant_(indexer.weights_proj.bias, 1 / indexer.scale)
    teacher, rows = next(_samples(teachers, indexer.recipe))
    scores = indexer.scores(start.inputs(teacher.hidden), teacher.cos, teacher.sin, rows)
    losses = divergences(teacher.logits(rows), factors[:, None, None] * scores, rows, indexer.recipe)
    indexer.weights_proj.bias.mul_(factors[losses.mean(1).argmin()])


@torch.no_grad()
def start_of(visit: Visit, teachers: Sequence[Teacher], recipe: Recipe) -> Start:
    """From some sequences, which should have several times as many tokens as the layer has inputs."""
    masses, gains, most_kept = _importance(teachers, recipe)
    variance, mean = torch.var_mean(visit.hidden[:, recipe.first :].float(), (0, 1))
    spread = ((variance + _LEAST_VARIANCE * variance.mean()) / (1 + _LEAST_VARIANCE)).sqrt()
    indexer = Indexer(recipe, len(mean), visit.angles[0].shape[1], mean.device, torch.float32)
    start, number = Start(indexer, mean, spread, most_kept), torch.arange(recipe.heads, device=mean.device)
    heads = masses.argsort(descending=True, stable=True)[number % len(masses)]
    _copy(start, visit, teachers[0].scale, heads, gains, rotation_of(visit))
    _set_thresholds(start, teachers, heads, math.log(_FLOOR * recipe.k) - _REPEAT_STEP * (number // len(masses)))
    _set_temperature(start, teachers)
    return start
