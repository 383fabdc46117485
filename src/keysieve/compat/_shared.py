"""What the adapters have in common."""

import torch
from torch import Tensor

from keysieve.errors import UnsupportedValue
from keysieve.runtime import checks


def only(name: str, value: object, *served: object) -> None:
    """Refuses an option unless it has one of the values that we serve."""
    if isinstance(value, Tensor) or value not in served:
        got = "given" if isinstance(value, Tensor) else repr(value)
        raise UnsupportedValue(f"{name} is {got}; keysieve serves only {' or '.join(map(repr, served))}")


def offset_positions(positions: Tensor, offsets: Tensor) -> Tensor:
    """Adds each row's offset in place, except to the padding."""
    return positions.addcmul_(offsets[:, None], (positions >= 0).to(offsets.dtype))


def check_offsets(name: str, offsets: Tensor, scores: Tensor) -> None:
    checks.tensor(name, offsets, scores.shape[:1], (torch.int32,), scores.device)
