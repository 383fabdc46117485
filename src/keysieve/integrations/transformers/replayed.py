"""Selections that the caller supplies, in place of the indexers' own."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from keysieve.runtime import checks

UNRECORDED = -2  # in a token's selection: it selects for itself


def checked_record(selections: object, layers: list[int]) -> dict[int, Tensor]:
    if isinstance(selections, Tensor):
        if selections.dim() < 4 or selections.shape[2] != len(layers):
            takes = f"a column takes [sequences, tokens, {len(layers)} layers, ..., k]"
            raise ValueError(f"selections has shape {list(selections.shape)}; {takes}")
        return dict(zip(layers, selections.unbind(2), strict=True))
    if not isinstance(selections, Mapping):
        raise TypeError(f"selections is a {type(selections).__name__}; it takes a record() or a column")
    if strangers := [layer for layer in selections if layer not in layers]:
        raise ValueError(f"selections has layers {strangers}; it takes those that attend to a selection, {layers}")
    return {layer: checks.is_tensor(f"selections[{layer}]", chosen) for layer, chosen in selections.items()}


def _is_unrecorded(chosen: Tensor) -> Tensor:
    return (chosen.flatten(2)[..., :1] == UNRECORDED).any(2)


def for_call(layer: int, chosen: Tensor, start: int, counts: Tensor, real: Tensor, may_be_empty: bool) -> Tensor:
    """The columns of `chosen` for the tokens from `start`, which can each select from `counts` [batch, tokens, ...].

    They stay on their device. The last token's may be missing, since `generate` never runs its last.
    """
    name, (lines, tokens, *heads) = f"selections[{layer}]", counts.shape
    checks.tensor(name, chosen, (lines, "tokens", *heads, "k"), checks.INTEGERS)
    if heads:
        checks.integer(f"the k of {name}", chosen.shape[-1], 0, limit=checks.MAX_K)
    if chosen.shape[1] < start + tokens - 1:
        raise ValueError(f"{name} has {chosen.shape[1]} tokens; it takes the call's {start + tokens}, or one fewer")
    chosen = chosen[:, start : start + tokens]
    real = real[:, : chosen.shape[1]] & ~_is_unrecorded(chosen).to(real.device)
    ordered, counts = chosen.to(counts.device).sort(-1).values[real], counts[:, : chosen.shape[1]][real]
    if not may_be_empty and ((counts > 0) & ~(ordered >= 0).any(-1)).any():
        got = f"{name} has no key for a real token that sees some, as if the record had padding there"
        raise ValueError(f"{got}; it takes selections that line up with the input's tokens")
    if ((ordered < -1) | (ordered >= counts[..., None])).any():
        raise ValueError(f"{name} names a key that its token does not see; it takes its own sequence's so far, or -1")
    if ((ordered.diff() == 0) & (ordered[..., 1:] >= 0)).any():
        raise ValueError(f"{name} names a key twice for one token; it takes distinct ones")
    return chosen


def completed(given: Tensor, real: Tensor, select: Callable[[slice], Tensor]) -> Tensor:
    """`given` for the tokens of `real` [batch, tokens], where `select` chooses for any that it lacks."""
    chosen = given.to(real.device, torch.int32)
    missing = pad(_is_unrecorded(chosen), (0, real.shape[1] - given.shape[1]), value=True) & real
    chosen = pad(chosen, (0, 0) * (chosen.dim() - 2) + (0, real.shape[1] - given.shape[1]))
    if tokens := missing.any(0).nonzero().flatten().tolist():
        some = slice(tokens[0], tokens[-1] + 1)
        own = select(some)
        k = max(own.shape[-1], chosen.shape[-1])
        own, chosen = (pad(one, (0, k - one.shape[-1]), value=-1) for one in (own, chosen))
        chosen[:, some][missing[:, some]] = own[missing[:, some]].int()
    chosen[~real] = -1
    return chosen
