"""`select_tokens`."""

import torch
from torch import Tensor

from keysieve.batch.host import Batch
from keysieve.caches.index import IndexCache
from keysieve.ops.passes import DEFAULT_SCRATCH_BYTES
from keysieve.ops.select_tokens.resolve import SELECT_TOKENS
from keysieve.ops.token_scores.inputs import AXES
from keysieve.ops.topk.hints import HintBuffer
from keysieve.ops.topk.outputs import complete
from keysieve.results import Selection
from keysieve.runtime.observe import explainable


@explainable
def select_tokens(
    q: Tensor,
    weights: Tensor,
    cache: IndexCache,
    batch: Batch,
    k: int,
    *,
    hint: Tensor | HintBuffer | None = None,
    hint_shift: int | Tensor = 0,
    return_scores: bool = False,
    out: Selection | None = None,
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
) -> Selection:
    """The `topk` of `index_scores` over the keys that each row sees, with positions and slots.

    It allocates at most `scratch_bytes` beyond its results, however many rows there are.
    The other arguments are those of `index_scores` and `topk`.
    """
    hint, shifts, shift, out = complete("q", q, AXES, torch.float32, k, True, hint, hint_shift, return_scores, out)
    SELECT_TOKENS.run(q, weights, cache, batch, k, scratch_bytes, hint, shifts, shift, out)
    return out
