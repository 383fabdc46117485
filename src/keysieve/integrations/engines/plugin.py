"""One process's plugin: which stages it serves, what it hands back to the engine, and what it says of both."""

import collections
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from keysieve.errors import CompileError, Unsupported
from keysieve.integrations.engines.settings import STAGES, Settings
from keysieve.integrations.engines.trial import Trial, is_watching, unwatched
from keysieve.runtime import compiler
from keysieve.runtime.observe import without_launching
from keysieve.runtime.warm_up import warm_up

_MOST_COUNTERS = 64  # each is a series on /metrics, and a reason may quote a size
_LEFT_OUT = "KEYSIEVE_PLUGIN leaves it out"

Function = Callable[..., Any]


class EnginesTurn(Exception):
    """A call that is the engine's by design, as when its kernel is the faster. It brings no warning.

    Its text, if any, says why a stage that served no call did not.
    """


class NotServed(RuntimeError):
    """A stage that must be ours cannot be."""


class _Thread(threading.local):
    suspended: tuple[str, ...] = ()


_thread = _Thread()
active: "Plugin | None" = None  # once this process has installed hooks


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_on(stage: str) -> bool:
    return active is not None and active.is_on(stage)


def is_alone(stage: str) -> bool:
    return active is not None and stage in active.alone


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
        with without_launching(), unwatched():
            calls()


class Plugin:
    """The stages that `setting` names, in one engine.

    Attributes:
        calls: how many were "served", "left" by design or "refused", by (stage, outcome, reason).
        given_up: why a stage is now wholly the engine's. `faulty` are those where its set-up is not the cause.
        required: why a stage may hand no call back.
        alone: those of them for which the engine has no kernel, and which are compared with our reference.
        trial: by which calls are compared with the engine's, for now.
    """

    def __init__(self, engine: str, setting: str) -> None:
        self.engine, self.settings, self.starting = engine, Settings.read(setting), True
        self.calls: collections.Counter[tuple[str, str, str]] = collections.Counter()
        self.given_up: dict[str, str] = {}
        self.faulty: set[str] = set()
        self.required: dict[str, str] = {}
        self.alone: frozenset[str] = frozenset()
        self.trial: Trial | None = None
        self.handed_back: dict[str, str] = {}  # the latest reason, for each stage that has a hook
        self._compiled_at_start = 0
        self.log = logging.getLogger(f"{engine}.keysieve")
        self.log.setLevel(logging.INFO)
        if not self.log.hasHandlers():  # an engine may load its plugins before it configures logging
            self.log.addHandler(logging.StreamHandler())

    def is_on(self, stage: str) -> bool:
        return stage in self.settings.stages and stage not in self.given_up

    @property
    def late_compiles(self) -> int:
        return len(compiler.binaries) - self._compiled_at_start

    def judge_of(self, stage: str) -> str:
        return "the reference" if stage in self.alone else "the engine"

    def stand_alone(self, stages: Collection[str], needed_by: str) -> None:
        self.alone, self.required = frozenset(stages), self.required | dict.fromkeys(stages, needed_by)
        for stage in stages:
            if not self.is_on(stage):
                self.give_up(stage, self.given_up.get(stage, _LEFT_OUT))

    def _lacking(self, stage: str, reason: str) -> NotServed:
        return NotServed(f"{self.required[stage]} needs keysieve's {stage} stage, but {reason}")

    def give_up(self, stage: str, reason: str, faulty: bool = True) -> None:
        if stage in self.alone:
            raise self._lacking(stage, reason)
        if self.is_on(stage):
            self.given_up[stage] = reason.partition("\n")[0]
            self.faulty.update([stage] * faulty)
            self.log.warning("keysieve leaves the %s stage to the engine: %s", stage, reason)

    def give_up_all(self, reason: str, faulty: bool = True) -> None:
        """Each stage that has a hook."""
        for stage in sorted(self.handed_back):
            self.give_up(stage, reason, faulty)

    def guard(self, stage: str, where: str, ours: Function, theirs: Function, outputs: Function | None) -> Function:
        """`ours`, with `theirs` behind it. Every replacement only fills outputs, so the engine can always redo one.

        In service, any error but a refusal or a failed compile is a fault, which must not hide behind a warning.
        """
        warned, self.handed_back[stage], served = False, "start-up did not reach it", (stage, "served", "")

        def declaring(*arguments: Any, **keywords: Any) -> Any:
            if outputs is not None and is_watching():
                outputs(*arguments, **keywords)
            return ours(*arguments, **keywords)

        @functools.wraps(theirs)
        def call(*arguments: Any, **keywords: Any) -> Any:
            nonlocal warned
            if (stage in _thread.suspended and stage not in self.alone) or not self.is_on(stage):
                return theirs(*arguments, **keywords)
            try:
                if self.trial is None and not self.starting:
                    result = ours(*arguments, **keywords)
                else:
                    both = (functools.partial(one, *arguments, **keywords) for one in (declaring, theirs))
                    result = self._run(stage, *both)
            except EnginesTurn as turn:
                outcome, reason = "left", str(turn)
            except Unsupported as refusal:
                outcome, reason = "refused", str(refusal)
                if not warned:
                    warned = True
                    self.log.warning("keysieve leaves some calls of %s to the engine: %s", where, refusal)
            except CompileError as failure:
                outcome, reason = "refused", str(failure).partition("\n")[0]
                self.give_up(stage, str(failure))
            except Exception as error:
                if not self.starting or isinstance(error, NotServed):
                    raise
                outcome, reason = "refused", ""
                self.give_up(stage, f"it raised {type(error).__name__}: {error}")
            else:
                self.calls[served] += 1
                return result
            self._hand_back(stage, outcome, reason)
            # After a refusal, the smaller stages inside the engine's function may still be ours.
            with suspended() if outcome == "left" else contextlib.nullcontext():
                return theirs(*arguments, **keywords)

        return call

    def _hand_back(self, stage: str, outcome: str, reason: str) -> None:
        if reason and stage in self.required:
            raise NotServed(
                f"{self.required[stage]} needs keysieve's {stage} stage, which cannot serve a call: {reason}"
            )
        self.handed_back[stage] = reason or self.handed_back[stage]
        known = (stage, outcome, reason) in self.calls or len(self.calls) < _MOST_COUNTERS
        self.calls[stage, outcome, reason if known else "other"] += 1

    def _run(self, stage: str, ours: Function, theirs: Function) -> Any:
        trial = self.trial
        if self.starting:
            ours = warm_up(progress=functools.partial(self._compiled, stage))(ours)
        if trial is None or stage not in trial.stages or _is_capturing():
            return ours()
        if stage in self.alone:
            return trial.run(stage, ours, None)
        # Where the engine's results are kept, the smaller stages inside its function can have their trial too.
        return trial.run(stage, ours, suspended()(theirs) if trial.keeps_ours else theirs)

    def _compiled(self, stage: str, done: int, total: int) -> None:
        if done in (1, total):
            self.log.info("keysieve has compiled %d of %d kernels for the %s stage", done, total, stage)

    def served(self) -> list[str]:
        """The stages that are on, and that start-up has reached."""
        return [stage for stage in sorted(STAGES) if self.is_on(stage) and (stage, "served", "") in self.calls]

    def not_served(self) -> dict[str, str]:
        """The other stages that were asked for, and why. The indexer has its own top-k."""
        reasons = dict.fromkeys(self.settings.named, "this model has no such stage") | self.handed_back | self.given_up
        covered = {*self.served(), *["topk"] * ("indexer" in self.served())}
        return {stage: why for stage, why in sorted(reasons.items()) if stage not in covered}

    def insist(self) -> None:
        """Stops the start-up, if a stage that must be served is not."""
        missing = self.not_served()
        for stage in self.required:
            if stage not in self.served():
                raise self._lacking(stage, missing.get(stage, _LEFT_OUT))
        if self.settings.strict and (missing or not self.served()):
            notes = "; ".join(f"{stage}: {why}" for stage, why in missing.items()) or "this model"
            raise NotServed(f"KEYSIEVE_STRICT is set, and keysieve does not serve {notes}")

    def finish_start_up(self) -> None:
        """Logs the stages that are served, and starts counting anew."""
        self.insist()
        notes = "".join(f" Not {stage}: {why}." for stage, why in self.not_served().items())
        if served := self.served():
            self.log.info("keysieve serves these stages of this model: %s.%s", ", ".join(served), notes)
        else:
            self.log.warning("keysieve serves no stage of this model.%s", notes)
        self.calls = collections.Counter({key: 0 for key in self.calls if key[1] == "served"})
        self.starting, self._compiled_at_start = False, len(compiler.binaries)
