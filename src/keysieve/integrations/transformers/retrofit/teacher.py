"""A layer's own attention over one sequence, for some of its rows."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from keysieve.integrations.transformers.dense.decoder import Visit
from keysieve.integrations.transformers.dense.indexer import Recipe
from keysieve.integrations.transformers.dense.interface import causal_sdpa

_LOGITS_AT_ONCE = 1 << 27


class Teacher(NamedTuple):
    """`hidden` is [tokens, hidden_size], `q` is [tokens, heads, dim], and `k` and `v` have the KV heads."""

    hidden: Tensor
    cos: Tensor
    sin: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float

    def runs(self, rows: Tensor, heads: int = 0) -> Iterator[Tensor]:
        """Of `rows`, so short that their logits take little memory, for attention's heads or so many."""
        tokens, own, _ = self.q.shape
        yield from rows.to(self.q.device).split(max(1, _LOGITS_AT_ONCE // (tokens * max(own, heads))))

    def is_unseen(self, rows: Tensor) -> Tensor:
        return torch.arange(len(self.k), device=rows.device) > rows[:, None]

    def logits(self, rows: Tensor) -> Tensor:
        """fp32 [rows, heads, tokens], and -inf for the keys that a row does not see."""
        q = (self.q[rows].float() * self.scale).unflatten(1, (self.k.shape[1], -1))
        logits = torch.einsum("rghd,tgd->rght", q, self.k.float()).flatten(1, 2)
        return logits.masked_fill_(self.is_unseen(rows)[:, None], -math.inf)

    def mass(self, rows: Tensor) -> Tensor:
        """[rows, tokens], the heads' mean weight on each key."""
        return self.logits(rows).softmax(2).mean(1)

    def best(self, rows: Tensor, scores: Tensor, k: int) -> Tensor:
        """[rows, tokens], whether a key is among the k that a row sees with the highest `scores`."""
        unseen = self.is_unseen(rows)
        chosen = scores.masked_fill(unseen, -math.inf).topk(min(k, scores.shape[1])).indices
        return torch.zeros_like(unseen).scatter_(1, chosen, True) & ~unseen


def with_teachers(visit: Visit, use: Callable[[list[Teacher]], object]) -> Tensor:
    """The layer's dense output, after `use` has had each of its sequences."""

    def attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        (cos, sin), hidden = visit.angles, visit.hidden
        use([Teacher(hidden[n], cos, sin, q[n], k[n], v[n], scale) for n in range(len(hidden))])
        return causal_sdpa(q, k, v, scale)

    return visit.run(attention)


def divergences(teacher_logits: Tensor, scores: Tensor, rows: Tensor, recipe: Recipe) -> Tensor:
    """For each row, KL(the heads' summed weights ‖ softmax(scores)), both over the keys that are ranked."""
    ranked = recipe.is_ranked(rows, scores.shape[-1])
    target = teacher_logits.log_softmax(2).logsumexp(1).masked_fill_(~ranked, -math.inf).log_softmax(1)
    student = scores.masked_fill(~ranked, -math.inf).log_softmax(-1)
    return (target.exp() * (target - student).where(ranked, 0)).sum(-1)
