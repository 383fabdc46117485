"""vLLM's batch-invariant mode, which it refuses for DeepSeek-V3.2 and GLM-5, and which our kernels can give."""

from typing import Any

from keysieve.integrations.engines import plugin as plugins
from keysieve.integrations.engines.plugin import NotServed, Plugin

_MODE, _PROJECTION = "VLLM_BATCH_INVARIANT", "DeepSeekV2FusedQkvAProjLinear"


def is_on() -> bool:
    return plugins.active is not None and plugins.active.required.get("attention") == _MODE


def declare(backend: Any) -> None:
    backend.supports_batch_invariance = classmethod(lambda _: True)


def offer(plugin: Plugin, config: Any) -> None:
    """If the mode is asked for, every row must take our kernels, with the same heads, whatever else is in its step."""
    from vllm import envs

    if not envs.VLLM_BATCH_INVARIANT:
        return
    from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

    if config.speculative_config is not None:
        raise NotServed(f"keysieve does not serve {_MODE} with speculative decoding, whose ragged steps it hands back")
    plugin.required = dict.fromkeys(("indexer", "attention"), _MODE)
    for name, value in (("sparse_mla_force_mqa", True), ("sparse_mla_shard_q", False)):
        if not hasattr(config.attention_config, name):
            raise NotServed(f"keysieve cannot serve {_MODE}, as this vLLM's attention_config lacks {name}")
        setattr(config.attention_config, name, value)
    declare(DeepseekV32IndexerBackend)
    _project_every_step_alike()


def _project_every_step_alike() -> None:
    """Even in this mode, V3.2's first projection has a kernel of its own for up to 16 rows. Its base class has not."""
    from vllm.model_executor.models import deepseek_v2

    if (projection := getattr(deepseek_v2, _PROJECTION, None)) is None:
        raise NotServed(f"keysieve cannot serve {_MODE}, as this vLLM lacks {_PROJECTION}")
    projection.forward = projection.__base__.forward
