"""What a worker can say of itself, and the same as metrics."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from keysieve.integrations.engines.plugin import Plugin
from keysieve.integrations.engines.shadow import Shadow


class Metric(NamedTuple):
    name: str
    is_counter: bool
    meaning: str
    labels: tuple[str, ...]


def _metric(name: str, meaning: str, *labels: str) -> Metric:
    return Metric(f"keysieve_{name}", name.endswith("_total"), meaning, ("engine", "rank", *labels))


_SERVED = _metric("stage_served", "1 if a stage is ours. Else 0, and why.", "stage", "reason")
_CALLS = _metric("calls_total", "Calls outside CUDA graphs.", "stage", "outcome", "reason")
_COMPILES = _metric("late_compiles_total", "Kernels that were compiled or loaded after start-up.")
_SHADOWED = _metric("shadow_calls_total", "Calls that also ran the engine's way.", "stage", "result")
_ERRORS = _metric("shadow_worst_error", "The largest relative error of a row.", "stage")
METRICS = (_SERVED, _CALLS, _COMPILES, _SHADOWED, _ERRORS)


def report_of(plugin: Plugin, shadow: Shadow, engine: int, rank: int) -> dict[str, Any]:
    """In plain types, which an engine can send between its processes. `engine` is the data-parallel rank."""
    return {
        "engine": engine,
        "rank": rank,
        "served": plugin.served(),
        "not_served": plugin.not_served(),
        "faults": {stage: plugin.given_up[stage] for stage in sorted(plugin.faulty)},
        "calls": [[*key, count] for key, count in sorted(plugin.calls.items())],
        "late_compiles": plugin.late_compiles,
        "shadow": {
            stage: dataclasses.asdict(shadow.trial.found[stage]) | {"failed_calls": shadow.failed[stage]}
            for stage in sorted({*plugin.served(), *shadow.trial.found} if plugin.settings.shadow else ())
        },
    }


def samples(report: dict[str, Any]) -> Iterator[tuple[Metric, tuple[str, ...], float]]:
    """Each series' metric, labels and value."""
    worker = str(report["engine"]), str(report["rank"])
    for stage, reason in (dict.fromkeys(report["served"], "") | report["not_served"]).items():
        yield _SERVED, (*worker, stage, reason), not reason
    for *labels, count in report["calls"]:
        yield _CALLS, (*worker, *labels), count
    yield _COMPILES, worker, report["late_compiles"]
    for stage, found in report["shadow"].items():
        yield _SHADOWED, (*worker, stage, "agreed"), found["calls"] - found["wrong_calls"]
        yield _SHADOWED, (*worker, stage, "disagreed"), found["wrong_calls"]
        yield _SHADOWED, (*worker, stage, "failed"), found["failed_calls"]
        yield _ERRORS, (*worker, stage), found["worst_error"]
