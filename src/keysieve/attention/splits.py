"""The fp32 partial results of attention whose keys are split across thread blocks."""

import torch
from torch import Tensor

from keysieve.results import AttentionState
from keysieve.runtime.sizes import ceil_div

PARTIALS_BYTES = 256 << 20
_INVARIANT_KEYS_PER_SPLIT = 256
_INVARIANT_MAX_SPLITS = 16


def invariant_splits(keys: int) -> int:
    """The splits under `batch_invariant`, from a bound on a row's keys that does not depend on the batch."""
    return min(ceil_div(keys, _INVARIANT_KEYS_PER_SPLIT), _INVARIANT_MAX_SPLITS)


def rows_per_pass(rows: int, heads: int, value_dim: int, splits: int) -> int:
    return rows if splits == 1 else min(rows, max(1, PARTIALS_BYTES // (splits * heads * (value_dim + 1) * 4)))


def partial_targets(state: AttentionState, splits: int, sinks: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Where a kernel writes its `out` and `lse`, with a leading split axis, and the sinks that it applies itself."""
    if splits == 1:
        return state.out[None], state.lse[None], sinks
    # With the rows outermost no stride depends on them, so Triton compiles one reduce for any batch.
    rows, heads, dim = state.out.shape
    outs = torch.empty(rows, heads, splits, dim, dtype=torch.float32, device=state.out.device)
    lses = torch.empty(rows, heads, splits, dtype=torch.float32, device=state.out.device)
    return outs.movedim(2, 0), lses.movedim(2, 0), None
