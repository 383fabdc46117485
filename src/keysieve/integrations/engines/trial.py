"""Running a call our way and the engine's, on the same inputs.

Generated tokens prove little, since rounding soon parts even two stock runs. So each call is compared where it is made.
Where the engine has no kernel, a few rows are compared with our reference.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from keysieve.integrations.engines import agreement
from keysieve.integrations.engines.agreement import Agreement, Scores
from keysieve.runtime.sizes import ceil_div
from keysieve.testing.outcome import elapsed, timed

_MOST_ROWS = 128  # of each output, since copies of a whole prefill's might not fit beside the engine's cache
_REFERENCE_ROWS = 16  # which takes a row at a time
_HEAD_START = 3_000_000  # cycles, in which the host queues a whole call, so that the GPU never waits for it
_REFERENCE = "the reference"

Reference = Callable[[int], Tensor]  # a row of vectors


class Sample:
    """Evenly spaced rows, which move on with each of a stage's calls."""

    def __init__(self, turn: int, most: int) -> None:
        self._turn, self._most, self.rows = turn, most, slice(0)

    def __call__(self, tensor: Tensor) -> Tensor:
        stride = max(1, ceil_div(len(tensor), self._most))
        self.rows = slice((len(tensor) - 1 - self._turn) % stride, None, stride)
        return tensor[self.rows]


class _Output(NamedTuple):
    """`pick` takes it from the function's result. With `scores` it holds lists, and else vectors."""

    pick: Callable[[Any, Sample], Tensor]
    sample: Sample
    scores: Scores | None
    reference: Reference | None

    def check(self, ours: Tensor) -> Agreement:
        """Against the reference."""
        rows, scores = [self.sample.rows.start + n * self.sample.rows.step for n in range(len(ours))], self.scores
        if not ours.numel():
            return Agreement()
        if scores is None:
            assert self.reference is not None
            return agreement.of_vectors(ours, torch.stack(list(map(self.reference, rows))), _REFERENCE)
        found = list(map(scores, rows))
        best = torch.stack([agreement.best_keys(one, ours.shape[-1]) for one in found])
        return agreement.of_lists(ours, best.view(ours.shape).to(ours.dtype), found.__getitem__, _REFERENCE)

    def compare(self, ours: Tensor, result: Any) -> Agreement:
        theirs, rows, scores = self.pick(result, self.sample), self.sample.rows, self.scores
        if ours.shape != theirs.shape:
            return Agreement(
                fault=f"some rows have the shape {list(ours.shape)}, and the engine's {list(theirs.shape)}"
            )
        if not ours.numel():
            return Agreement()
        if scores is None:
            return agreement.of_vectors(ours, theirs)
        return agreement.of_lists(ours, theirs, lambda row: scores(rows.start + row * rows.step))


class _Call(NamedTuple):
    """What a replacement has declared. `undo` runs before the engine's function, and `at_end` after the last run."""

    sample: Callable[[], Sample]
    outputs: list[_Output]
    undo: list[Callable[[], object]]
    at_end: contextlib.ExitStack


class _Thread(threading.local):
    call: _Call | None = None


_thread = _Thread()


@contextlib.contextmanager
def _watching(call: _Call | None) -> Iterator[None]:
    before, _thread.call = _thread.call, call
    try:
        yield
    finally:
        _thread.call = before


def unwatched() -> contextlib.AbstractContextManager[None]:
    return _watching(None)


def is_watching() -> bool:
    return _thread.call is not None


def will_return(
    pick: Callable[[Any, Sample], Tensor], scores: Scores | None = None, reference: Reference | None = None
) -> None:
    """Declares vectors [rows, ...], or given their `scores` lists, which `pick` samples from the call's result.

    A stage that may stand alone gives its vectors' `reference`.
    """
    if call := _thread.call:
        call.outputs.append(_Output(pick, call.sample(), scores, reference))


def will_write(out: Tensor, scores: Scores | None = None, reference: Reference | None = None) -> None:
    """The same for a tensor of the engine's, before it is filled."""
    if call := _thread.call:
        will_return(lambda _, some: some(out), scores, reference)
        rows = call.sample()(out)
        call.undo.append(functools.partial(rows.copy_, rows.clone()))  # or a function that skips it would agree


def pin(owner: object, method: str, result: object) -> None:
    """Until this call's trial ends, a method that must not run twice just returns its first result."""
    if call := _thread.call:
        call.at_end.enter_context(mock.patch.object(owner, method, return_value=result))


def _microseconds(call: Callable[[], object]) -> float:
    if torch.cuda.is_initialized():
        torch.cuda._sleep(_HEAD_START)
        return elapsed(call)[1]
    return timed(call, torch.device("cpu"))[1]


@dataclasses.dataclass
class Trial:
    """The calls of `stages` run both ways.

    Attributes:
        keeps_ours: whether the model goes on with our results, which then run once more. Else it has the engine's.
        on_error: told what the engine's function or the comparison raised, in place of the caller.
    """

    stages: Collection[str]
    keeps_ours: bool = False
    timed: bool = False
    on_error: Callable[[str, Exception], None] | None = None
    found: dict[str, Agreement] = dataclasses.field(default_factory=lambda: collections.defaultdict(Agreement))

    def run(self, stage: str, ours: Callable[[], Any], theirs: Callable[[], Any] | None) -> Any:
        """Ours goes first, so that a call which it hands back costs nothing more. Without `theirs` it stands alone."""
        sample = functools.partial(Sample, self.found[stage].calls, _MOST_ROWS if theirs else _REFERENCE_ROWS)
        with contextlib.ExitStack() as at_end:
            with _watching(call := _Call(sample, [], [], at_end)):
                result = ours()
            if not call.outputs:
                return result
            try:
                mine = [one.pick(result, one.sample).clone() for one in call.outputs]
                if theirs is None:
                    found = [one.check(rows) for one, rows in zip(call.outputs, mine, strict=True)]
                else:
                    del result
                    for undo in call.undo:
                        undo()
                    result = theirs()
                    found = [one.compare(rows, result) for one, rows in zip(call.outputs, mine, strict=True)]
            except Exception as error:
                if self.on_error is None:
                    raise
                self.on_error(stage, error)
                return ours()
            times = (_microseconds(ours), _microseconds(theirs) if theirs else 0.0) if self.timed else (0.0, 0.0)
            wrong = any(one.fault for one in found)
            self.found[stage] += sum(found, Agreement(calls=1, wrong_calls=int(wrong), microseconds=times))
            if self.keeps_ours and theirs:
                del result
                return ours()
            return result
