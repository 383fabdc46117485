"""Comparing a share of the live steps with the engine's own code."""

import collections

from keysieve.integrations.engines.plugin import Plugin
from keysieve.integrations.engines.settings import STAGES
from keysieve.integrations.engines.trial import Trial


class Shadow:
    """It only reports: the graphs that were captured at start-up hold our kernels, so no stage can step back now.

    Attributes:
        failed: the calls of each stage where the engine's function or the comparison raised, as for lack of memory.
    """

    def __init__(self, plugin: Plugin) -> None:
        self.trial = Trial(STAGES, keeps_ours=True, on_error=self._note_failure)
        self.failed: collections.Counter[str] = collections.Counter()
        self._plugin, self._calls, self._eager_steps = plugin, 0, 0
        self._warned: set[str] = set()

    def next_step(self) -> Trial | None:
        """Eager steps are counted and not drawn, so that every rank picks the same. A graph's replay calls no hook."""
        for stage, found in self.trial.found.items():
            if found.fault and stage not in self._warned:
                self._warned.add(stage)
                self._plugin.log.error(
                    "keysieve's %s stage disagreed with %s: %s", stage, self._plugin.judge_of(stage), found.fault
                )
        calls, share = self._plugin.calls.total(), self._plugin.settings.shadow
        self._eager_steps, self._calls = self._eager_steps + (calls != self._calls), calls
        return self.trial if int((self._eager_steps + 1) * share) > int(self._eager_steps * share) else None

    def _note_failure(self, stage: str, error: Exception) -> None:
        if not self.failed[stage]:
            self._plugin.log.warning("keysieve could not compare a call of the %s stage: %r", stage, error)
        self.failed[stage] += 1
