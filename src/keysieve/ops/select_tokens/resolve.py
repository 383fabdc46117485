"""`select_tokens`' parameters, checks and back ends."""

import functools

import torch
from torch import Tensor

from keysieve.batch import parameter as batches
from keysieve.batch.host import Batch
from keysieve.batch.reference import rows_of
from keysieve.caches.index import IndexCache
from keysieve.ops.passes import passes
from keysieve.ops.select_tokens.matrix import FromMatrix, rows_per_pass
from keysieve.ops.select_tokens.sm90.gated import MatrixOrGated
from keysieve.ops.token_scores import inputs
from keysieve.ops.token_scores.portable.launch import PortableScorer
from keysieve.ops.token_scores.resolve import portable_declines, scores_by_reference
from keysieve.ops.token_scores.sm90.launch import HopperScorer, declines, has_gate
from keysieve.ops.topk import outputs
from keysieve.ops.topk.reference import topk
from keysieve.results import Selection
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, Prepared, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Option
from keysieve.runtime.symbols import Sizes


def check(
    q: Tensor,
    weights: Tensor,
    cache: IndexCache,
    batch: Batch,
    k: int,
    scratch_bytes: int,
    hint: Tensor | None,
    hint_shifts: Tensor | None,
    hint_shift: int,
    out: Selection,
) -> None:
    inputs.check(q, weights, cache, batch)
    checks.integer("scratch_bytes", scratch_bytes, 1)
    outputs.check(q.shape[0], k, torch.float32, q.device, hint, hint_shifts, hint_shift, out)


def check_sizes(call: Call, sizes: Sizes) -> None:
    batches.check_sizes(call.batch, call.cache.buffer.shape[1], sizes)
    if call.hint is not None:
        outputs.check_hint_lines(sizes.hint_lines, sizes.rows, sizes.requests)


def query_bytes(q: Tensor, cache: IndexCache) -> int:
    return q.shape[1] * (q.shape[2] + 4) if inputs.needs_quantizing(q.dtype, cache.format) else 0


def best_of(scores: Tensor, k: int, cache: IndexCache, batch: Batch, owners: list[tuple[int, int]]) -> Selection:
    requests, seen = torch.tensor(owners, device=scores.device).T
    return topk(scores, k, lengths=seen, page_table=batch.page_table, page_size=cache.page_size, requests=requests)


def _by_reference(
    q: Tensor,
    weights: Tensor,
    cache: IndexCache,
    batch: Batch,
    k: int,
    scratch_bytes: int,
    hint: Tensor | None,
    hint_shifts: Tensor | None,
    hint_shift: int,
    out: Selection,
) -> None:
    rows, capacity, owners = len(q), batch.capacity(cache.page_size), rows_of(batch, len(q), cache.page_size)
    for offset, count in passes(rows, rows_per_pass(rows, capacity, query_bytes(q, cache), scratch_bytes)):
        some = slice(offset, offset + count)
        scores = scores_by_reference(q[some], weights[some], cache, batch, owners[some])
        outputs.copy_into(out, best_of(scores, k, cache, batch, owners[some]), some)
        del scores  # before the next pass allocates


def _on_hopper(call: Call) -> Prepared:
    return MatrixOrGated(call) if has_gate(call) else FromMatrix(HopperScorer, True, call)


SELECT_TOKENS = Operation(
    "select_tokens",
    {**inputs.PARAMETERS, "k": Option(int), "scratch_bytes": Option(int), **outputs.PARAMETERS},
    check,
    [
        Backend("sm90", "hopper", _on_hopper, declines),
        Backend("portable", "gpu", functools.partial(FromMatrix, PortableScorer, False), portable_declines),
        reference(_by_reference),
    ],
    check_sizes,
)
