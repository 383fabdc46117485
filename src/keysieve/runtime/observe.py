"""Looking at calls after they are planned and before they launch."""

import contextlib
import threading
from collections.abc import Iterator

from keysieve.runtime.operation import Observer, Planned, observers
from keysieve.runtime.symbols import Frame


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    thread = threading.get_ident()
    outer, observers[thread] = observers.get(thread), observer
    try:
        yield
    finally:
        if outer is None:
            del observers[thread]
        else:
            observers[thread] = outer


def without_launching() -> contextlib.AbstractContextManager[None]:
    """Calls inside are checked and planned, and a surrounding `warm_up` sees them, but nothing is read or written."""
    outer = observers.get(threading.get_ident())

    def note(planned: Planned, frame: Frame) -> bool:
        if outer is not None:
            outer(planned, frame)
        return False

    return observing(note)


@contextlib.contextmanager
def recording(within_functions: bool = False) -> Iterator[list[tuple[Planned, Frame]]]:
    """Calls inside are checked, planned and listed, and launch no kernel of ours.

    Args:
        within_functions: whether a `HostFunction` that launches kernels runs, so that those are listed too.
    """
    seen: list[tuple[Planned, Frame]] = []

    def note(planned: Planned, frame: Frame) -> bool:
        seen.append((planned, frame))
        return within_functions and getattr(planned.choice.prepared, "launches", False)

    with observing(note):
        yield seen
