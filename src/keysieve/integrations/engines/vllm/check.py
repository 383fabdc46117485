"""The check at start-up: each stage beside the engine's own code, on the loaded model, before any graph is captured."""

import time
from collections.abc import Callable
from typing import Any

import torch

from keysieve.integrations.engines.agreement import Agreement
from keysieve.integrations.engines.plugin import NotServed, Plugin
from keysieve.integrations.engines.settings import STAGES
from keysieve.integrations.engines.trial import Trial
from keysieve.integrations.engines.vllm import ranks
from keysieve.integrations.engines.vllm.synthetic import Steps


def _found(plugin: Plugin, steps: Steps, trial: Trial) -> dict[str, Agreement]:
    """On this rank."""
    plugin.trial = trial
    try:
        steps.run()
    finally:
        plugin.trial = None
    return trial.found


def _compare(plugin: Plugin, steps: Steps) -> int:
    """Returns the rows that were compared. Every rank takes the same steps, whatever it finds."""
    found = _found(plugin, steps, Trial(STAGES))
    for stage, one in sorted(found.items()):
        if one.fault:
            plugin.give_up(stage, f"it disagrees with the engine: {one.fault}")
    ranks.step_back_together(plugin)
    rows = ranks.gather({stage: one.rows for stage, one in found.items()})
    for stage, reason in plugin.handed_back.items():
        if plugin.is_on(stage) and not any(rank.get(stage) for rank in rows):
            plugin.given_up[stage] = reason
    # So far the engine selected after we did, and would have made up for a side effect that we lack.
    proven = {stage for stage in plugin.handed_back if plugin.is_on(stage)}
    selects = "indexer" if "indexer" in proven else "topk"
    both = {selects, "attention"} <= proven
    if both and (fault := _found(plugin, steps, Trial(["attention"]))["attention"].fault):
        plugin.give_up(selects, f"attention disagrees with the engine's after our selection: {fault}")
    if "indexer" in plugin.served():
        del plugin.calls["topk", "served", ""]  # it was reached only inside the engine's indexer
    return sum(one.rows for one in found.values())


def check(plugin: Plugin, worker: Any, span: Callable[[], int]) -> None:
    """Leaves on only the stages that agree on every rank. Within `span()` tokens, a row selects every key."""
    if absent := ranks.without_the_plugin():
        plugin.give_up_all(f"rank {absent[0]} runs without the plugin")
        return
    began = time.perf_counter()
    ranks.step_back_together(plugin)
    length = 0
    try:
        if any(map(plugin.is_on, plugin.handed_back)):
            length = Steps.longest(worker, span())
    except Exception as error:  # a new release may have changed anything that the steps are made of
        plugin.give_up_all(f"the start-up check cannot run: {type(error).__name__}: {error}")
    if length := min(ranks.gather(length)):
        try:
            steps = Steps(worker, length)
            with steps.leaving_no_trace():
                rows = _compare(plugin, steps)
        except (NotServed, torch.OutOfMemoryError, torch.AcceleratorError):
            raise  # these may be this rank's alone, and the others would wait for it
        except Exception as error:
            plugin.give_up_all(f"the start-up check failed: {type(error).__name__}: {error}")
        else:
            seconds = time.perf_counter() - began
            plugin.log.info(
                "keysieve compared %d rows with the engine's, to %d tokens, in %.1f s", rows, length, seconds
            )
    ranks.step_back_together(plugin)
