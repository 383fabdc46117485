"""One process's plugin: which stages it serves, what it hands back to the engine, and what it says of both."""

import collections
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

from keysieve.errors import CompileError, Unsupported
from keysieve.runtime.observe import without_launching
from keysieve.runtime.warm_up import warm_up

STAGES = ("topk", "indexer", "attention", "queries")

Function = Callable[..., Any]


class EnginesTurn(Exception):
    """A call that is the engine's by design, as when its kernel is the faster. It brings no warning.

    Its text, if any, says why a stage that served no call did not.
    """


def parse_stages(setting: str) -> set[str]:
    stages = {name.strip() for name in setting.split(",")} - {""}
    if unknown := stages - {"all", *STAGES}:
        takes = ",".join(STAGES)
        raise ValueError(f"KEYSIEVE_PLUGIN names {', '.join(sorted(unknown))}; it takes off, all, or some of {takes}")
    return set(STAGES) if "all" in stages else stages


class _Thread(threading.local):
    suspended: tuple[str, ...] = ()


_thread = _Thread()
active: "Plugin | None" = None  # once this process has installed hooks


def is_on(stage: str) -> bool:
    return active is not None and active.is_on(stage)


@contextlib.contextmanager
def suspended(*stages: str) -> Iterator[None]:
    """Inside, this thread's calls of these stages, or of all, go to the engine."""
    before, _thread.suspended = _thread.suspended, stages or STAGES
    try:
        yield
    finally:
        _thread.suspended = before


def rehearse(calls: Callable[[], object]) -> None:
    """During start-up, compiles for `calls` without running them. They are the kinds that a warm-up step may miss."""
    if active is not None and active.starting:
        with without_launching():
            calls()


class Plugin:
    """The stages that `setting` names, in one engine.

    Attributes:
        calls: how many were "served", "left" by design or "refused", by (stage, outcome).
        given_up: why a stage is now wholly the engine's.
    """

    def __init__(self, engine: str, setting: str) -> None:
        self.engine, self.stages, self.starting = engine, parse_stages(setting), True
        self.calls: collections.Counter[tuple[str, str]] = collections.Counter()
        self.given_up: dict[str, str] = {}
        self._reasons: dict[str, str] = {}  # for each stage that has a hook
        self.log = logging.getLogger(f"{engine}.keysieve")
        self.log.setLevel(logging.INFO)
        if not self.log.hasHandlers():  # an engine may load its plugins before it configures logging
            self.log.addHandler(logging.StreamHandler())

    def is_on(self, stage: str) -> bool:
        return stage in self.stages and stage not in self.given_up

    def give_up(self, stage: str, reason: str) -> None:
        if self.is_on(stage):
            self.given_up[stage] = reason.partition("\n")[0]
            self.log.warning("keysieve leaves the %s stage to the engine: %s", stage, reason)

    def guard(self, stage: str, where: str, ours: Function, theirs: Function) -> Function:
        """`ours`, with `theirs` behind it. Every replacement only fills outputs, so the engine can always redo one.

        Any error but these three is a fault, which must not hide behind a warning.
        """
        warned, self._reasons[stage] = False, "the engine's warm-up did not reach it"

        @functools.wraps(theirs)
        def call(*arguments: Any, **keywords: Any) -> Any:
            nonlocal warned
            if stage in _thread.suspended or not self.is_on(stage):
                return theirs(*arguments, **keywords)
            try:
                result = self._run(stage, ours, arguments, keywords)
            except EnginesTurn as reason:
                self.calls[stage, "left"] += 1
                self._reasons[stage], by_design = str(reason) or self._reasons[stage], True
            except Unsupported as refusal:
                self.calls[stage, "refused"] += 1
                self._reasons[stage], by_design = str(refusal), False
                if not warned:
                    warned = True
                    self.log.warning("keysieve leaves some calls of %s to the engine: %s", where, refusal)
            except CompileError as failure:
                self.give_up(stage, str(failure))
                by_design = False
            else:
                self.calls[stage, "served"] += 1
                return result
            # After a refusal, the smaller stages inside the engine's function may still be ours.
            with suspended() if by_design else contextlib.nullcontext():
                return theirs(*arguments, **keywords)

        return call

    def _run(self, stage: str, ours: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not self.starting:
            return ours(*arguments, **keywords)
        with warm_up(progress=functools.partial(self._compiled, stage)):
            return ours(*arguments, **keywords)

    def _compiled(self, stage: str, done: int, total: int) -> None:
        if done in (1, total):
            self.log.info("keysieve has compiled %d of %d kernels for the %s stage", done, total, stage)

    def finish_start_up(self) -> None:
        """Logs the stages that the engine's warm-up steps reached."""
        self.starting = False
        served = [stage for stage in sorted(self.stages) if self.is_on(stage) and self.calls[stage, "served"]]
        reasons = self._reasons | self.given_up
        covered = {*served, *["topk"] * ("indexer" in served)}
        notes = "".join(f" Not {stage}: {why}." for stage, why in sorted(reasons.items()) if stage not in covered)
        if served:
            self.log.info("keysieve serves these stages of this model: %s.%s", ", ".join(served), notes)
        else:
            self.log.warning("keysieve serves no stage of this model.%s", notes)
