"""The operations behind `select_tokens`: plain, with forced keys, nominating blocks, and among such candidates."""

import dataclasses
import functools

import torch
from torch import Tensor

from keysieve.batch import parameter as batches
from keysieve.batch.reference import rows_of
from keysieve.caches.index import IndexCache
from keysieve.kernels.common import candidates
from keysieve.kernels.common.forced_keys import Forcing, forcing_bytes
from keysieve.kernels.common.token_scoring import needs_quantizing
from keysieve.kernels.common.token_selection import FromMatrix, rows_per_pass
from keysieve.kernels.portable.token_scores import launch as portable
from keysieve.kernels.sm90.fused_select import launch as fused
from keysieve.kernels.sm90.pruning import launch as pruned
from keysieve.kernels.sm90.token_scores import launch as sm90
from keysieve.ops.blocks.reference import nominate
from keysieve.ops.indexer import index_scores
from keysieve.ops.indexer import reference as definition
from keysieve.ops.topk import outputs
from keysieve.ops.topk.reference import topk
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Option
from keysieve.runtime.symbols import Sizes

MAX_BLOCK_SIZE = 1024
_PARAMETERS = {**index_scores.PARAMETERS, "k": Option(int), "scratch_bytes": Option(int), **outputs.PARAMETERS}


def _check(args: Arguments) -> None:
    index_scores.check_inputs(args)
    checks.integer("scratch_bytes", args.scratch_bytes, 1)
    outputs.check(args, args.q, torch.float32)


def _check_forced(args: Arguments) -> None:
    _check(args)
    checks.forced("keys", args.first, args.local, args.k)


def _check_blocks(name: str, dtypes: tuple[torch.dtype, ...], args: Arguments) -> None:
    _check(args)
    blocks = getattr(args, name)
    checks.integer("k", args.k, 1)
    checks.tensor(name, blocks, (len(args.q), "blocks"), dtypes, args.q.device)
    checks.integer(f"{name}' width", blocks.shape[1], 1, limit=checks.MAX_K)
    checks.integer("block_size", args.block_size, 1, limit=MAX_BLOCK_SIZE)


def _check_sizes(call: Call, sizes: Sizes) -> None:
    batches.check_sizes(call.batch, call.cache.buffer.shape[1], sizes)
    if call.hint is not None:
        outputs.check_hint_rows(sizes.hint_rows, sizes.rows, sizes.requests)


def _query_bytes(q: Tensor, cache: IndexCache) -> int:
    return q.shape[1] * (q.shape[2] + 4) if needs_quantizing(q.dtype, cache.format) else 0


def _by_reference(args: Arguments) -> None:
    """It takes the kernels' passes, so that it refuses the same `scratch_bytes`."""
    (q, _, cache, batch), nominated = args[:4], getattr(args, "candidates_out", None)
    capacity, row_bytes = batch.capacity(cache.page_size), _query_bytes(q, cache)
    row_bytes += 0 if nominated is None else candidates.maxima_bytes(capacity, args.block_size)
    first, local = getattr(args, "first", 0), getattr(args, "local", 0)
    row_bytes += forcing_bytes(first) if first or local else 0
    step = rows_per_pass(len(q), capacity, row_bytes, args.scratch_bytes)
    for some, owners, scores in index_scores.scores_in_passes(args, step):
        requests, seen = torch.tensor(owners, device=q.device).T
        paging = {"page_table": batch.page_table, "page_size": cache.page_size, "requests": requests}
        outputs.copy_into(args.out, topk(scores, args.k, lengths=seen, first=first, local=local, **paging), some)
        if nominated is not None:
            nominated[some] = nominate(scores, seen.tolist(), nominated.shape[1], args.block_size)
        del scores  # before the next pass allocates


def _among_by_reference(args: Arguments) -> None:
    (q, weights, cache, batch), blocks, size = args[:4], args.candidates, args.block_size
    candidates.rows_among(len(q), blocks.shape[1], size, _query_bytes(q, cache), args.scratch_bytes)
    for row, (request, seen) in enumerate(rows_of(batch, len(q), cache.page_size)):
        one, pages = slice(row, row + 1), batch.page_table[request : request + 1].flatten()
        (query,), (weight,) = definition.as_scored(q[one], weights[one], cache)
        best = definition.select_among(query, weight, cache, pages, seen, blocks[row], size, args.k)
        outputs.copy_into(args.out, best, one)


def _of_whole_blocks(backend: Backend) -> Backend:
    return dataclasses.replace(
        backend, declines=lambda call: candidates.declines_split_blocks(call) or backend.declines(call)
    )


SELECT_TOKENS = Operation(
    "select_tokens",
    _PARAMETERS,
    _check,
    [pruned.BACKEND, fused.BACKEND, sm90.backend(FromMatrix), portable.backend(FromMatrix), reference(_by_reference)],
    _check_sizes,
)
FORCED = Operation(
    "select_tokens_forced",
    _PARAMETERS | {"first": Option(int), "local": Option(int)},
    _check_forced,
    [sm90.backend(Forcing), portable.backend(Forcing), reference(_by_reference)],
    _check_sizes,
)
NOMINATE = Operation(
    "select_tokens_candidates_out",
    _PARAMETERS | {"candidates_out": Array("rows _", written=True), "block_size": Option(int)},
    functools.partial(_check_blocks, "candidates_out", (torch.int32,)),
    [sm90.backend(candidates.Nominating), portable.backend(candidates.Nominating), reference(_by_reference)],
    _check_sizes,
)
AMONG = Operation(
    "select_tokens_candidates",
    _PARAMETERS | {"candidates": Array("rows _"), "block_size": Option(int)},
    functools.partial(_check_blocks, "candidates", checks.INTEGERS),
    [*(_of_whole_blocks(one.backend(candidates.Among)) for one in (sm90, portable)), reference(_among_by_reference)],
    _check_sizes,
)
