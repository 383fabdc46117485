"""The plugin's life in a worker: entering, the start-up check, each step, and what it answers when asked."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from keysieve import leave_sms_free
from keysieve.errors import Unsupported
from keysieve.integrations.engines import plugin as plugins
from keysieve.integrations.engines.agreement import Agreement
from keysieve.integrations.engines.check import ELASTIC, check, or_stepping_back
from keysieve.integrations.engines.hooks import after, follow, install, wrap_once
from keysieve.integrations.engines.plugin import Function, Plugin
from keysieve.integrations.engines.ranks import Ranks
from keysieve.integrations.engines.report import report_of
from keysieve.integrations.engines.settings import STAGES
from keysieve.integrations.engines.shadow import Shadow
from keysieve.integrations.engines.trial import Trial
from keysieve.integrations.engines.vllm import ampere, invariance, registry
from keysieve.integrations.engines.vllm.families import family_of
from keysieve.integrations.engines.vllm.synthetic import Steps

PHASES = ("prefill", "decode")
REPORT, COMPARE = "keysieve_report", "keysieve_compare"  # methods for the engine's `collective_rpc`

_SM_CONTROL = "vllm.v1.worker.ubatch_utils:SMControlContextManager"
_DISPATCH = "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.dispatch"


def totals(answers: Iterable[dict[str, Any]], phases: Sequence[str] = PHASES) -> dict[str, Agreement]:
    """By stage, over the workers' answers to `COMPARE`."""
    by_stage: dict[str, Agreement] = collections.defaultdict(Agreement)
    for answer, phase in itertools.product(answers, phases):
        for stage, found in answer[phase].items():
            by_stage[stage] += Agreement(**found)
    return dict(by_stage)


def enter(plugin: Plugin, wrapper: Any) -> None:
    """Once the worker has its GPU and its process groups, and before it loads the model."""
    if plugins.active is None:
        follower = _Follower(plugin, wrapper)
        setattr(wrapper, REPORT, follower.report)
        setattr(wrapper, COMPARE, follower.compare)


class _Follower:
    def __init__(self, plugin: Plugin, wrapper: Any) -> None:
        from vllm.config import set_current_vllm_config

        self._plugin, self._worker, self._shadow = plugin, wrapper.worker, Shadow(plugin)
        self._trials: dict[str, Trial] = {}  # by phase, while every step is compared
        self._live = True
        on_the_host = getattr(wrapper.vllm_config.attention_config, "hisparse_config", None) is not None
        family = family_of(wrapper.vllm_config.model_config.hf_text_config, on_the_host)
        if on_the_host:
            registry.respect_a_chosen_backend(plugin, wrapper.vllm_config.attention_config)
        with set_current_vllm_config(wrapper.vllm_config):
            if preparation := ampere.capability() and family.on_ampere:
                ampere.prepare(plugin, wrapper.vllm_config, preparation)
            if family.can_be_invariant:
                invariance.offer(plugin, wrapper.vllm_config)
            install(plugin, family.hooks, on_any_gpu=bool(preparation))
        worker = f"{type(wrapper.worker).__module__}:{type(wrapper.worker).__name__}"
        ranks = None
        with or_stepping_back(plugin):
            from vllm.distributed import get_world_group

            if wrapper.vllm_config.parallel_config.enable_elastic_ep:
                raise Unsupported(ELASTIC)
            wrap_once(f"{worker}.compile_or_warm_up_model", self._around_warm_up)
            ranks = self._ranks = Ranks(get_world_group())
        if ranks is None:
            plugin.finish_start_up()
        follow(plugin, f"{worker}.execute_model", "the steps", self._before_each_step)
        follow(plugin, f"{worker}.execute_dummy_batch", "an idle rank's steps", self._without_trials)
        after(plugin, f"{_SM_CONTROL}.__enter__", lambda control: leave_sms_free(control.comm_sms), "the free SMs")
        after(plugin, f"{_SM_CONTROL}.__exit__", lambda _: leave_sms_free(0), "the free SMs")

    def _around_warm_up(self, warm_up: Function) -> Function:
        def call(worker: Any, *arguments: Any, **keywords: Any) -> Any:
            plugin = self._plugin
            if not plugin.starting:
                return self._without_trials(warm_up)(worker, *arguments, **keywords)
            with or_stepping_back(plugin):
                model = worker.vllm_config.model_config
                most = model.max_model_len - worker.vllm_config.num_speculative_tokens - 2
                check(plugin, self._ranks, model.hf_text_config, most, functools.partial(Steps, worker))
            plugin.insist()
            result = warm_up(worker, *arguments, **keywords)
            self._ranks.step_back_together(plugin)
            plugin.finish_start_up()
            return result

        return call

    def _without_trials(self, method: Function) -> Function:
        """For steps on made-up inputs, which may hold anything."""

        def call(*arguments: Any, **keywords: Any) -> Any:
            self._plugin.trial, self._live = None, False
            try:
                return method(*arguments, **keywords)
            finally:
                self._live = True

        return call

    def _before_each_step(self, execute: Function) -> Function:
        """A trial lasts until the next step, as a drafter runs after this method."""

        def call(worker: Any, step: Any) -> Any:
            plugin = self._plugin
            if self._trials:
                longest = max(step.num_scheduled_tokens.values(), default=0)
                plugin.trial = self._trials[PHASES[longest <= worker.model_runner.decode_query_len]]
            elif plugin.settings.shadow and self._live and not plugin.starting:
                plugin.trial = self._shadow.next_step()
            return execute(worker, step)

        return call

    def _without_graphs(self, dispatch: Function) -> Function:
        from vllm.config import CUDAGraphMode

        def call(*arguments: Any, **keywords: Any) -> Any:
            found = dispatch(*arguments, **keywords)
            return dataclasses.replace(found, cg_mode=CUDAGraphMode.NONE) if self._trials else found

        return call

    def compare(self, on: bool, timed: bool = False) -> dict[str, dict[str, dict[str, Any]]]:
        """Starts or stops comparing every step. Returns what was found since the last call, by phase and stage."""
        found = {
            phase: {stage: dataclasses.asdict(one) for stage, one in trial.found.items() if one.calls}
            for phase, trial in self._trials.items()
        }
        follow(self._plugin, _DISPATCH, "the choice of graphs", self._without_graphs)
        self._trials = {phase: Trial(STAGES, keeps_ours=True, timed=timed) for phase in PHASES if on}
        self._plugin.trial = None
        return found

    def report(self) -> dict[str, Any]:
        return report_of(
            self._plugin, self._shadow, self._worker.parallel_config.data_parallel_index, self._worker.rank
        )
