"""`warm_up`."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

from keysieve.runtime import checks, compiler
from keysieve.runtime.launch import Launch
from keysieve.runtime.observe import observing
from keysieve.runtime.operation import Planned, Resolved
from keysieve.runtime.symbols import Frame

_log = logging.getLogger("keysieve")
_warmed: weakref.WeakSet[Resolved] = weakref.WeakSet()


@contextlib.contextmanager
def warm_up(*, threads: int | None = None, progress: Callable[[int, int], None] | None = None) -> Iterator[None]:
    """Compiles, on threads, every kernel that the calls inside could need at any other size.

    Those calls run as usual. Afterwards, no call that differs from one of them only in its rows, requests, lengths,
    pages or table width compiles anything. It watches the calling thread alone.

    Args:
        threads: by default, one for each CPU that the process may use.
        progress: called with the kernels done and their total, as the context waits for them. They are also logged.
    """
    checks.optional_integer("threads", threads, 1)
    if progress is not None and not callable(progress):
        raise TypeError(f"progress is a {type(progress).__name__}; it takes a function of two ints")
    seen: set[Resolved] = set()
    launches: dict[tuple[compiler.Kernel, Any], Launch] = {}
    builds: dict[Future[compiler.Binary], Launch] = {}
    pool = ThreadPoolExecutor(threads or len(os.sched_getaffinity(0)), "keysieve-compile")

    def start(planned: Planned, _: Frame) -> bool:
        resolved = planned.resolved
        for launch in () if resolved in seen or resolved in _warmed else resolved.chooser.variants():
            if launches.setdefault((launch.kernel, launch.target.device), launch) is launch:
                builds[pool.submit(compiler.binary_of, launch.kernel, launch.target.gpu.target)] = launch
        seen.add(resolved)
        return True

    try:
        with observing(start):
            yield
        for done, build in enumerate(as_completed(builds), 1):
            builds[build].loaded  # noqa: B018 - raises what the build did
            _log.info("compiled %d of %d kernels", done, len(builds))
            if progress is not None:
                progress(done, len(builds))
        _warmed.update(seen)
    finally:
        pool.shutdown(cancel_futures=True)
