"""Which rows attend to every key under `prefill="dense"`. That depends on a row's own sequence alone."""

from typing import Literal

import torch
from torch import Tensor

from keysieve.integrations.transformers.step import Step, in_graph

Prefill = Literal["sparse", "dense"]
PREFILLS = ("sparse", "dense")
MOST_DECODED = 32  # A sequence that gets more real tokens in one call is given a prompt. Drafts are fewer.


def prompt_rows(step: Step) -> Tensor | bool:
    """[batch, tokens], or a bool where it is known that all real tokens are alike."""
    if step.positions.shape[1] <= MOST_DECODED:
        return False
    real, sequences = step.positions >= 0, step.sequences()
    if step.packing is None:
        counts = real.sum(1, keepdim=True)
    else:
        counts = torch.tensor(step.packing.lengths, device=real.device)[sequences]
    rows = real & (counts > MOST_DECODED)
    if in_graph(rows):
        return rows
    some, every = torch.stack([rows.any(), (rows == real).all()]).tolist()
    return rows if some and not every else bool(some)
