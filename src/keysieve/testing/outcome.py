"""What a run of one layer found, and how it is measured against the reference."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from keysieve import (
    Batch,
    IndexCache,
    KVCache,
    LatentCache,
    block_scores,
    formats,
    index_scores,
    quantize_index_queries,
    reference,
)
from keysieve.kernels.common.token_scoring import needs_quantizing
from keysieve.ops.attention.reference import Source
from keysieve.runtime.sizes import ceil_div

T = TypeVar("T")

# docs/promises.md gives the reasons.
LIMITS = {"wrong_selections": 0.0, "score_error": 2**-11, "attention_error": 6e-3}
CHECKED_ROWS = 4
CANDIDATE_SIZE = 8
BLOCK_SIZE = 128


class InputError(Exception):
    """Something wrong with what the user gave, in one line."""


@dataclass
class Outcome:
    title: str
    scale: float = 1.0
    scale_from: str = "the model's"
    kernels: dict[str, str] = field(default_factory=dict)
    microseconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, self.figures.values()))

    @property
    def passed(self) -> bool:
        return self.finite and all(self.errors[name] <= limit for name, limit in LIMITS.items())

    def note_error(self, name: str, error: float) -> None:
        """Keeps the worst, and NaN is the worst of all."""
        self.errors[name] = max(self.errors.get(name, 0.0), math.inf if math.isnan(error) else error)


def relative_error(got: Tensor, wanted: Tensor) -> float:
    return float((got.double() - wanted.double()).norm() / wanted.double().norm().clamp(min=1e-300))


def timed(call: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """The call's result and its microseconds. On a GPU an untimed first call compiles the kernels."""
    if device.type == "cpu":
        began = time.perf_counter()
        return call(), (time.perf_counter() - began) * 1e6
    call()
    return elapsed(call)


def elapsed(call: Callable[[], T]) -> tuple[T, float]:
    """The call's result, and the microseconds that it takes on the current GPU."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    result = call()
    end.record()
    end.synchronize()
    return result, start.elapsed_time(end) * 1e3


def some_rows(rows: int) -> list[int]:
    return sorted({i * (rows - 1) // (CHECKED_ROWS - 1) for i in range(CHECKED_ROWS)})


def _alone(batch: Batch, request: int, seen: int) -> Batch:
    """The batch of one row, which sees `seen` keys of `request`."""
    return Batch(batch.page_table[request : request + 1], batch.lengths.new_tensor([seen]))


def _note_scores(outcome: Outcome, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    got, wanted = (torch.cat(side, -1) for side in zip(*pairs, strict=True))
    outcome.note_error("score_error", relative_error(got, wanted))


def check_selection(
    outcome: Outcome,
    q: Tensor,
    weights: Tensor,
    cache: IndexCache,
    batch: Batch,
    positions: Tensor,
    candidates: Tensor | None = None,
) -> None:
    """Scores a few rows alone. Their scores must be near the reference's, and their selection exactly their top k.

    The error is that of all their scores together: a first row has one score, which may cancel to nearly nothing.
    With `candidates`, the other keys are out of the running.
    """
    owners, pairs = reference.rows_of(batch, len(q), cache.page_size), []
    for row in some_rows(len(q)):
        request, seen = owners[row]
        alone = _alone(batch, request, seen)
        query = (q[row : row + 1], weights[row : row + 1])
        if needs_quantizing(q.dtype, cache.format):
            query = quantize_index_queries(*query, power_of_two_scales=formats.named(cache.format).power_of_two_queries)
        scores = index_scores(*query, cache, alone)[:, :seen]
        wanted = reference.index_scores(*query, cache, alone.page_table, [(0, seen)])[:, :seen]
        pairs.append((scores, wanted))
        keys = torch.arange(seen, device=q.device)
        if candidates is not None:
            keys = keys[torch.isin(keys // CANDIDATE_SIZE, candidates[row])]
        best = torch.nn.functional.pad(keys, (0, 1), value=-1)[
            reference.topk(scores[:, keys], positions.shape[1]).positions
        ]
        outcome.note_error("wrong_selections", float((best[0] != positions[row]).sum()))
    _note_scores(outcome, pairs)


def check_candidates(
    outcome: Outcome, q: Tensor, weights: Tensor, cache: IndexCache, batch: Batch, candidates: Tensor
) -> None:
    """A few rows' nominated blocks must be exactly those that their scores give."""
    owners = reference.rows_of(batch, len(q), cache.page_size)
    for row in some_rows(len(q)):
        (request, seen), one = owners[row], slice(row, row + 1)
        scores = index_scores(q[one], weights[one], cache, _alone(batch, request, seen))
        wanted = reference.nominate(scores, [seen], candidates.shape[1], CANDIDATE_SIZE)
        outcome.note_error("wrong_selections", float((wanted != candidates[one]).sum()))


def check_attention(
    outcome: Outcome, q: Tensor, sources: Sequence[Source], scale: float, sinks: Tensor | None, out: Tensor
) -> None:
    rows = some_rows(len(q))
    wanted = reference.sparse_attention(q[rows], [(cache, slots[rows]) for cache, slots in sources], scale, sinks)
    outcome.note_error("attention_error", relative_error(out[rows], wanted.out))


def check_block_selection(outcome: Outcome, q: Tensor, cache: IndexCache, batch: Batch, blocks: Tensor) -> None:
    """As `check_selection`, for `select_blocks` with its default options."""
    owners, pairs = reference.rows_of(batch, len(q), cache.page_size), []
    for row in some_rows(len(q)):
        (request, seen), query = owners[row], q[row : row + 1]
        alone, count = _alone(batch, request, seen), ceil_div(seen, BLOCK_SIZE)
        scores = block_scores(query, cache, alone)[..., :count]
        wanted = reference.block_scores(query, cache, alone.page_table, [(0, seen)], BLOCK_SIZE)[..., :count]
        pairs.append((scores, wanted))
        best = reference.select_blocks(scores, [count], blocks.shape[2])
        outcome.note_error("wrong_selections", float((best[0] != blocks[row]).sum()))
    _note_scores(outcome, pairs)


def check_paged_attention(
    outcome: Outcome,
    q: Tensor,
    cache: LatentCache | KVCache,
    batch: Batch,
    blocks: Tensor | None,
    scale: float,
    out: Tensor,
    block_size: int = BLOCK_SIZE,
    tail: str | None = None,
) -> None:
    """`out` is attention over `blocks`, or without them over every visible key."""
    owners, rows, wanted = reference.rows_of(batch, len(q), cache.page_size), some_rows(len(q)), []
    for row in rows:
        pages, seen = batch.page_table[owners[row][0]], owners[row][1]
        if blocks is None:
            wanted.append(reference.attend_window(q[row], cache, pages, seen, seen, scale).out)
        else:
            wanted.append(
                reference.attend_blocks(q[row], cache, pages, seen, blocks[row], block_size, scale, None, tail).out
            )
    outcome.note_error("attention_error", relative_error(out[rows], torch.stack(wanted)))
