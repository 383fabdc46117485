"""Our counters on the server's own /metrics, which gathers what each of the engine's processes has recorded."""

from typing import Any

from keysieve.integrations.engines.report import METRICS, Metric, samples


class Recorder:
    """Make it only once the engine has chosen Prometheus' folder, as the client reads that on import."""

    def __init__(self) -> None:
        from prometheus_client import Counter, Gauge

        self._recorded: dict[tuple[Metric, tuple[str, ...]], float] = {}
        self._metrics = {
            one: Counter(one.name, one.meaning, one.labels)
            if one.is_counter
            else Gauge(one.name, one.meaning, one.labels, multiprocess_mode="mostrecent")
            for one in METRICS
        }

    def record(self, report: dict[str, Any]) -> None:
        values = {(metric, labels): value for metric, labels, value in samples(report)}
        for (metric, labels), value in (dict.fromkeys(self._recorded, 0.0) | values).items():
            series = self._metrics[metric].labels(*labels)
            if metric.is_counter:
                series.inc(value - self._recorded.get((metric, labels), 0))
            else:
                series.set(value)
        self._recorded = values
