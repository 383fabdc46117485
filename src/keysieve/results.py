"""What the operations return."""

from typing import NamedTuple

from torch import Tensor


class Selection(NamedTuple):
    """Each row's selected keys, [rows, k], lined up entry for entry.

    Positions ascend and are followed by -1; there the slot is -1 and the score -inf.
    """

    positions: Tensor | None = None
    slots: Tensor | None = None
    scores: Tensor | None = None


class AttentionState(NamedTuple):
    """Attention over some keys: `out` [rows, heads, dim], and the fp32 natural log-sum-exp `lse` [rows, heads].

    A result always has both. As the argument `out`, it may leave either out, and the call allocates that.
    """

    out: Tensor = None  # type: ignore[assignment]
    lse: Tensor = None  # type: ignore[assignment]
