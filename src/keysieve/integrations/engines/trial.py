"""Running a call our way and the engine's, on the same inputs.

Generated tokens prove little, since rounding soon parts even two stock runs. So each call is compared where it is made.
"""

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve.integrations.engines import agreement
from keysieve.integrations.engines.agreement import Agreement, Scores
from keysieve.runtime.sizes import ceil_div
from keysieve.testing.outcome import elapsed

Returned = Callable[..., Sequence[Tensor]]  # from some rows of each of a function's results, the vectors to compare

_MOST_ROWS = 128  # of each output, since copies of a whole prefill's might not fit beside the engine's cache
_HEAD_START = 3_000_000  # cycles, in which the host queues a whole call, so that the GPU never waits for it


class _Written(NamedTuple):
    """A view of some rows of an output, what they held before, and how ours compare with the engine's."""

    rows: Tensor
    before: Tensor
    compare: Callable[[Tensor, Tensor], Agreement]


class _Thread(threading.local):
    written: list[_Written] | None = None
    turn = 0


_thread = _Thread()


def _sample(rows: int) -> slice:
    """Evenly spaced rows, which move on with each call."""
    stride = max(1, ceil_div(rows, _MOST_ROWS))
    return slice((rows - 1 - _thread.turn) % stride, None, stride)


@contextlib.contextmanager
def _watching(written: list[_Written] | None) -> Iterator[None]:
    before, _thread.written = _thread.written, written
    try:
        yield
    finally:
        _thread.written = before


def unwatched() -> contextlib.AbstractContextManager[None]:
    return _watching(None)


def is_watching() -> bool:
    return _thread.written is not None


def will_write(out: Tensor, scores: Scores | None = None) -> None:
    """A replacement calls this before it fills the engine's tensor with vectors, or given `scores`, with lists."""
    if _thread.written is None or not out.numel():
        return
    rows = _sample(len(out))

    def compare(ours: Tensor, theirs: Tensor) -> Agreement:
        if scores is None:
            return agreement.of_vectors(ours, theirs)
        return agreement.of_lists(ours, theirs, lambda row: scores(rows.start + row * rows.step))

    _thread.written.append(_Written(out[rows], out[rows].clone(), compare))


def _sampled(result: Any, returned: Returned | None) -> Sequence[Tensor]:
    if returned is None:
        return ()
    parts = result if isinstance(result, tuple) else (result,)
    return returned(*(one[_sample(len(one))].clone() if isinstance(one, Tensor) else one for one in parts))


def _microseconds(call: Callable[[], object]) -> float:
    if torch.cuda.is_initialized():
        torch.cuda._sleep(_HEAD_START)
        return elapsed(call)[1]
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1e6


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

    def run(self, stage: str, ours: Callable[[], Any], theirs: Callable[[], Any], returned: Returned | None) -> Any:
        """Ours goes first, so that a call which it hands back costs nothing more."""
        written: list[_Written] = []
        turn = _thread.turn = self.found[stage].calls
        with _watching(written):
            result = ours()
        if not written and returned is None:
            return result
        try:
            mine, result = _sampled(result, returned), None
            filled = [rows.clone() for rows, _, _ in written]
            for rows, before, _ in written:  # or else a function that no longer writes them would agree
                rows.copy_(before)
            result = theirs()
            _thread.turn = turn  # which a smaller stage inside the engine's function may have moved
            found = [compare(one, rows) for one, (rows, _, compare) in zip(filled, written, strict=True)]
            found += [agreement.of_vectors(*pair) for pair in zip(mine, _sampled(result, returned), strict=True)]
        except Exception as error:
            if self.on_error is None:
                raise
            self.on_error(stage, error)
            return ours()
        times = (_microseconds(ours), _microseconds(theirs)) if self.timed else (0.0, 0.0)
        wrong = any(one.fault for one in found)
        self.found[stage] += sum(found, Agreement(calls=1, wrong_calls=int(wrong), microseconds=times))
        if self.keeps_ours:
            del result
            return ours()
        return result
