"""Where keysieve enters vLLM. Each of the engine's processes starts here, and follows what it turns out to run."""

import functools
import os

from keysieve.integrations.engines.hooks import after
from keysieve.integrations.engines.plugin import Plugin
from keysieve.integrations.engines.settings import PREFIX
from keysieve.integrations.engines.vllm import metrics, worker
from keysieve.integrations.engines.vllm.families import HOOKS

__all__ = ["HOOKS", "start"]

_FOR_RAY = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def start(setting: str) -> None:
    plugin = Plugin("vllm", setting)
    # Ray's data-parallel actors get only the variables that are listed.
    os.environ[_FOR_RAY] = ",".join(sorted({*os.environ.get(_FOR_RAY, "").split(","), PREFIX} - {""}))
    after(plugin, "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", functools.partial(worker.enter, plugin))
    metrics.join(plugin)
