"""When our results count as the same as an engine's, or as our reference's."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

# Two bf16 attention kernels differ by up to 0.004 in a row. One wrong head of 128 gives 0.1.
MOST_ERROR = 2**-5
# Keys tie if their scores are this close, relative to the row's largest. FP8 tensor cores sum with about 14 bits.
TIE = 2**-8
_MOST_EXAMINED = 4  # of a call's lists, as the reference is slow and with dummy weights every key ties

Scores = Callable[[int], Tensor]  # a row's, by the reference: [lists of the row, keys], and -inf where it sees none


def _only_ties_differ(ours: Tensor, theirs: Tensor, scores: Tensor) -> bool:
    """For one list of each."""
    mine, other = ([key for key in one.tolist() if key >= 0] for one in (ours, theirs))
    swapped = set(mine) ^ set(other)
    if not len(mine) == len(other) == len(set(mine)) == len(set(other)) or max(swapped, default=0) >= len(scores):
        return False
    contested = scores[list(swapped)]
    return not swapped or bool(contested.max() - contested.min() <= TIE * scores.nan_to_num(0, 0, 0).abs().max())


@dataclasses.dataclass
class Agreement:
    """What the comparisons of one stage have found.

    Attributes:
        calls: that ran both ways. Of these, `wrong_calls` disagreed, and `fault` describes the first.
        rows: that were compared. Each head's list is a row.
        tied_rows: lists that differ, but only in keys whose scores tie.
        worst_error: of a row of vectors, in the Euclidean norm and relative to the engine's.
        microseconds: the GPU's time for these calls, if they were timed: ours, and the engine's.
    """

    calls: int = 0
    wrong_calls: int = 0
    rows: int = 0
    tied_rows: int = 0
    worst_error: float = 0.0
    fault: str | None = None
    microseconds: tuple[float, float] = (0.0, 0.0)

    def __add__(self, other: "Agreement") -> "Agreement":
        return Agreement(
            self.calls + other.calls,
            self.wrong_calls + other.wrong_calls,
            self.rows + other.rows,
            self.tied_rows + other.tied_rows,
            max(self.worst_error, other.worst_error),
            self.fault or other.fault,
            (self.microseconds[0] + other.microseconds[0], self.microseconds[1] + other.microseconds[1]),
        )


def of_lists(ours: Tensor, theirs: Tensor, scores: Scores, other: str = "the engine") -> Agreement:
    """For selections [rows, k] or [rows, heads, k], in any order and padded with negative numbers."""
    heads = math.prod(ours.shape[1:-1])
    ours, theirs = (lists.flatten(0, -2).clamp(min=-1).sort().values for lists in (ours, theirs))
    differing = (ours != theirs).any(1).nonzero()[:, 0]
    found = Agreement(rows=len(ours), tied_rows=len(differing))
    if not len(differing):
        return found
    mine, rest = ours[differing], theirs[differing]
    missing = (mine.gather(1, torch.searchsorted(mine, rest).clamp_(max=mine.shape[1] - 1)) != rest).sum(1)
    uneven = (mine >= 0).sum(1) != (rest >= 0).sum(1)
    for place in (missing + uneven * mine.shape[1]).argsort(descending=True)[:_MOST_EXAMINED].tolist():
        row, head = divmod(int(differing[place]), heads)
        if not _only_ties_differ(mine[place], rest[place], scores(row)[head]):
            counts = [int((one[place] >= 0).sum()) for one in (mine, rest)]
            shared = len(set(mine[place].tolist()) & set(rest[place].tolist()) - {-1})
            fault = f"a row selects {counts[0]} keys and {other} {counts[1]}, of which {shared} are the same"
            return Agreement(rows=len(ours), fault=f"{fault}, and ties do not explain it")
    return found


def of_vectors(ours: Tensor, theirs: Tensor, other: str = "the engine") -> Agreement:
    """For [rows, ...]. A row where the engine's is not finite, as in its padding, proves nothing."""
    ours, theirs = ours.flatten(1).float(), theirs.flatten(1).float()
    norms = theirs.norm(dim=1)
    errors = ((ours - theirs).norm(dim=1) / norms.clamp(min=torch.finfo().tiny)).nan_to_num(math.inf, math.inf)
    live = norms.isfinite()
    worst, rows = torch.stack([errors.where(live, 0).max(), live.sum()]).tolist()
    fault = f"a row differs from {other}'s by {worst:.2g} of its norm, where {MOST_ERROR:.2g} is allowed"
    return Agreement(rows=int(rows), worst_error=worst, fault=fault if worst > MOST_ERROR else None)


def best_keys(scores: Tensor, k: int) -> Tensor:
    """The lists [lists, k] that a row's `Scores` call for."""
    best, positions = torch.nn.functional.pad(scores, (0, k), value=-math.inf).topk(k)
    return positions.masked_fill(best == -math.inf, -1)
