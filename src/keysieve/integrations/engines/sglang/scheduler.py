"""The plugin's life in a scheduler's process: the start-up check, each step, and the metrics."""

import functools
import time
from typing import Any

from keysieve.errors import Unsupported
from keysieve.integrations.engines.check import ELASTIC, check, or_stepping_back
from keysieve.integrations.engines.hooks import after, follow, wrap_once
from keysieve.integrations.engines.plugin import Function, NotServed, Plugin
from keysieve.integrations.engines.ranks import Ranks
from keysieve.integrations.engines.report import report_of
from keysieve.integrations.engines.sglang.metrics import Recorder
from keysieve.integrations.engines.sglang.synthetic import Steps
from keysieve.integrations.engines.shadow import Shadow

_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_FIRST_CAPTURE = "sglang.srt.model_executor.model_runner_components.cuda_graph_setup:capture_prefill_graph"
_RECORD_EVERY = 1.0  # seconds
_DECODED = 4  # tokens that a request must have room for after its prompt


class Follower:
    """Make it once the process has its groups and its hooks, and before it loads the model."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin, self._shadow = plugin, Shadow(plugin)
        self._unchecked: Any = None  # the scheduler, from when it starts to capture graphs until the check
        self._ranks: Ranks | None = None
        self._recorder: Recorder | None = None
        self._recorded_at = 0.0
        with or_stepping_back(plugin):
            from sglang.srt.runtime_context import get_exec, get_parallel

            if get_exec().moe.elastic_ep_backend is not None:
                raise Unsupported(ELASTIC)
            wrap_once(f"{_SCHEDULER}.init_all_cuda_graphs", self._noting_the_scheduler)
            wrap_once(_FIRST_CAPTURE, self._checking_first)
            self._ranks = Ranks(get_parallel().world_group)
        after(plugin, f"{_SCHEDULER}.get_init_info", lambda _: self._finish_start_up())
        follow(plugin, f"{_SCHEDULER}.run_batch", "the steps", self._around_each_step)
        after(plugin, f"{_SCHEDULER}.on_idle", lambda _: self._record(), "the pauses")

    def _noting_the_scheduler(self, capture: Function) -> Function:
        def call(scheduler: Any) -> Any:
            self._unchecked = scheduler if self._plugin.starting else None
            return capture(scheduler)

        return call

    def _checking_first(self, capture: Function) -> Function:
        """The target model's graphs come before any drafter's."""

        def call(*, model_runner: Any, eager_runner: Any, **options: Any) -> Any:
            scheduler, self._unchecked = self._unchecked, None
            if scheduler is not None and self._ranks is not None:
                with or_stepping_back(self._plugin):
                    model, steps_of = model_runner.model_config, functools.partial(Steps, scheduler, eager_runner)
                    check(self._plugin, self._ranks, model.hf_text_config, model.context_len - _DECODED, steps_of)
                self._plugin.insist()
            return capture(model_runner=model_runner, eager_runner=eager_runner, **options)

        return call

    def _finish_start_up(self) -> None:
        from sglang.srt.runtime_context import get_observability

        if not self._plugin.starting:
            return
        if self._unchecked is not None and self._ranks is not None:
            raise NotServed("this SGLang captured its graphs without keysieve's start-up check; unset KEYSIEVE_PLUGIN")
        if self._ranks is not None:
            self._ranks.step_back_together(self._plugin)
        self._plugin.finish_start_up()
        self._recorder = Recorder() if get_observability().enable_metrics else None
        self._record()

    def _around_each_step(self, run: Function) -> Function:
        def call(scheduler: Any, batch: Any, *arguments: Any, **keywords: Any) -> Any:
            plugin = self._plugin
            if plugin.settings.shadow and not plugin.starting:
                plugin.trial = self._shadow.next_step()
            try:
                return run(scheduler, batch, *arguments, **keywords)
            finally:
                plugin.trial = None
                self._record()

        return call

    def _record(self) -> None:
        if self._recorder is not None and (now := time.monotonic()) > self._recorded_at + _RECORD_EVERY:
            from sglang.srt.runtime_context import get_parallel

            self._recorded_at, place = now, (get_parallel().dp_rank or 0, get_parallel().world_group.rank)
            self._recorder.record(report_of(self._plugin, self._shadow, *place))
