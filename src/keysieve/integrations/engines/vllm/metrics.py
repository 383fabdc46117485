"""Our counters on the server's own /metrics. The workers hold them, so each scrape asks the workers."""

import asyncio
import contextlib
import sys
import types
from collections.abc import AsyncIterator, Sequence
from typing import Any

from keysieve.integrations.engines.hooks import after
from keysieve.integrations.engines.plugin import NotServed, Plugin
from keysieve.integrations.engines.report import METRICS, samples
from keysieve.integrations.engines.vllm.worker import REPORT

ON_EVERY_NODE = "install it, and set its variables, on every node"

_PATIENCE = 2.0  # seconds. The workers answer between two steps, and a scrape must not wait for a long one.


async def ask_workers(engine: Any, method: str, *arguments: object) -> list[Any]:
    """An `AsyncLLM`'s own `collective_rpc` drops the answers of every data-parallel engine but the first."""
    answers = await engine.engine_core.call_utility_all_async("collective_rpc", method, None, arguments, None)
    return [one for workers in answers for one in workers]


async def is_everywhere(engine: Any) -> bool:
    """Asked without an error, as one worker's would leave the others' answers in vLLM 0.35's queues."""
    return all(REPORT in names for names in await ask_workers(engine, "__dir__"))


def _exposition(reports: Sequence[dict[str, Any]], absent: bool) -> bytes:
    """In Prometheus' text format."""
    from prometheus_client import generate_latest
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    kinds = {True: CounterMetricFamily, False: GaugeMetricFamily}
    families = {one: kinds[one.is_counter](one.name, one.meaning, labels=one.labels) for one in METRICS}
    for metric, labels, value in (sample for report in reports for sample in samples(report)):
        families[metric].add_metric(labels, value)
    every = [GaugeMetricFamily("keysieve_absent", "1 if a worker runs without the plugin.", absent), *families.values()]
    text: bytes = generate_latest(types.SimpleNamespace(collect=lambda: every))
    return text


class Scraper:
    """Keeps the workers' latest reports, and has at most one question under way."""

    def __init__(self, plugin: Plugin) -> None:
        self._log, self.absent = plugin.log, False
        self._reports: list[dict[str, Any]] = []
        self._asking: asyncio.Task[None] | None = None

    async def scrape(self, engine: Any) -> bytes:
        if engine is not None and not self.absent:  # a server that only renders prompts has no engine
            if self._asking is None or self._asking.done():
                self._asking = asyncio.create_task(self._ask(engine))
            await asyncio.wait([self._asking], timeout=_PATIENCE)
        return _exposition(self._reports, self.absent)

    async def _ask(self, engine: Any) -> None:
        try:
            if self._reports or await is_everywhere(engine):
                self._reports = await ask_workers(engine, REPORT)
            else:
                self.absent = True
                self._log.warning("keysieve is absent from some workers: %s", ON_EVERY_NODE)
        except Exception as error:  # the engine's own metrics must still be served
            self._log.warning("keysieve could not read its workers' counters: %r", error)


def _add_to(plugin: Plugin, app: Any) -> None:
    """Ahead of the engine's route, since with several API servers that makes a new registry for each scrape."""
    from starlette.concurrency import run_in_threadpool
    from starlette.responses import Response
    from starlette.routing import Route

    routes = [route for route in app.routes if isinstance(route, Route) and route.path == "/metrics"]
    if not routes:
        plugin.log.warning("keysieve exports no metrics, as this vllm has moved its route for them")
        return
    scraper, lifespan = Scraper(plugin), app.router.lifespan_context

    async def metrics(request: Any) -> Any:
        theirs = await run_in_threadpool(routes[0].endpoint, request)
        ours = await scraper.scrape(app.state.engine_client)
        return Response(theirs.body + ours, headers={"Content-Type": theirs.headers["Content-Type"]})

    @contextlib.asynccontextmanager
    async def asking_at_once(app: Any) -> AsyncIterator[Any]:
        """So that the log says if the workers lack the plugin, with or without a scrape."""
        await scraper.scrape(app.state.engine_client)
        if scraper.absent and plugin.settings.strict:
            raise NotServed("KEYSIEVE_STRICT is set, and keysieve is absent from some workers")
        async with lifespan(app) as state:
            yield state

    app.routes.insert(0, Route("/metrics", metrics))
    app.router.lifespan_context = asking_at_once


def join(plugin: Plugin) -> None:
    """In a process that may become an API server. Its module would add a second to a worker's start."""
    if "fastapi" in sys.modules:
        target = "vllm.entrypoints.serve.instrumentator.metrics:attach_router"
        after(plugin, target, lambda app: _add_to(plugin, app), "its metrics")
