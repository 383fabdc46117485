"""`select_tokens`."""

import torch
from torch import Tensor

from keysieve.batch.host import Batch, check_batch
from keysieve.batch.packed import paged
from keysieve.caches.index import IndexCache
from keysieve.errors import UnsupportedValue
from keysieve.kernels.common.passes import DEFAULT_SCRATCH_BYTES
from keysieve.ops.autograd.refusal import refuse, wanted
from keysieve.ops.indexer.index_scores import AXES
from keysieve.ops.indexer.selection import AMONG, FORCED, NOMINATE, SELECT_TOKENS
from keysieve.ops.topk.hints import HintBuffer, keep_last_rows
from keysieve.ops.topk.outputs import complete
from keysieve.results import Selection
from keysieve.runtime import checks
from keysieve.runtime.explain import explainable


@explainable
def select_tokens(
    q: Tensor,
    weights: Tensor,
    cache: IndexCache,
    batch: Batch,
    k: int,
    *,
    first: int = 0,
    local: int = 0,
    candidates: Tensor | None = None,
    candidates_out: Tensor | None = None,
    block_size: int = 8,
    hint: Tensor | HintBuffer | None = None,
    hint_shift: int | Tensor = 0,
    return_scores: bool = False,
    out: Selection | None = None,
    scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
) -> Selection:
    """The `topk` of `index_scores` over the keys that each row sees, with positions and slots.

    It allocates at most `scratch_bytes` beyond its results, however many rows there are.
    The other arguments are those of `index_scores` and `topk`.

    Args:
        first, local: a row always takes so many of its first and of its newest keys, within k.
        candidates: [rows, n], blocks in any order. Only their keys are scored, so the time does not grow with the
            context. -1, repeats and blocks that the row does not see are ignored.
        candidates_out: an int32 [rows, n] buffer. It gets each row's newest block, and the n - 1 others whose best
            key scores highest: ascending, and then -1.
        block_size: the keys in a block of either.
    """
    hints = ragged = None
    given, batch = batch, paged(batch, q, cache)
    if type(hint) is HintBuffer and getattr(batch, "query_starts", None) is not None:
        checks.shape_of("q", q, AXES)
        check_batch(batch, q)
        hints, ragged = hint, given
    hint, shifts, shift, out = complete(
        "q", q, AXES, torch.float32, k, True, hint, hint_shift, return_scores, out, ragged
    )
    if batch is not given and batch.requests != given.requests:
        hint = None  # the table's rows no longer number the requests
    forces = type(first) is not int or type(local) is not int or first or local
    if candidates is None and candidates_out is None:
        if type(block_size) is not int:
            checks.integer("block_size", block_size, 1)
        if forces:
            FORCED.run(q, weights, cache, batch, k, scratch_bytes, hint, shifts, shift, out, first, local)
        else:
            SELECT_TOKENS.run(q, weights, cache, batch, k, scratch_bytes, hint, shifts, shift, out)
    elif forces:
        checks.forced("keys", first, local, checks.MAX_K)
        raise UnsupportedValue("first or local is given with candidates or candidates_out; it takes one or the other")
    elif candidates is None:
        NOMINATE.run(q, weights, cache, batch, k, scratch_bytes, hint, shifts, shift, out, candidates_out, block_size)
    elif candidates_out is None:
        AMONG.run(q, weights, cache, batch, k, scratch_bytes, hint, shifts, shift, out, candidates, block_size)
    else:
        raise UnsupportedValue("candidates and candidates_out are both given; it takes one of them")
    if hints is not None and out.positions is not None:
        keep_last_rows(hints, given, out.positions)
    if out.scores is not None and wanted(q, weights, cache):
        inputs = {"q": q, "weights": weights, "cache": cache}
        return Selection(out.positions, out.slots, *refuse("select_tokens", inputs, out.scores))
    return out
