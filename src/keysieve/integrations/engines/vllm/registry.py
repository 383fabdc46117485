"""vLLM's extension points, which take our subclasses of its own classes."""

from typing import Any

from keysieve.integrations.engines.plugin import Plugin
from keysieve.integrations.engines.vllm import ampere, invariance


def respect_a_chosen_backend(plugin: Plugin, attention_config: Any) -> None:
    backends = attention_config.backend, *attention_config.backend_per_kind.values()
    if chosen := [backend.name for backend in backends if backend]:
        plugin.give_up("attention", f"the attention back end {chosen[0]} was asked for", faulty=False)


def as_backend(name: str, plugin: Plugin, impl: type) -> None:
    """Takes over a built-in name, since the cache's layout and the default choice both go by it."""
    from vllm.config import get_current_vllm_config
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    respect_a_chosen_backend(plugin, get_current_vllm_config().attention_config)
    if not plugin.is_on("attention"):
        return
    theirs = AttentionBackendEnum[name].get_class()
    members = {"get_impl_cls": staticmethod(lambda: impl), "__module__": __name__}
    ours = globals()[name] = type(name, (theirs,), members)  # the engine finds it again by its qualified name
    if "attention" in plugin.alone:
        ampere.declare(ours, impl)
    if invariance.is_on():
        invariance.declare(ours)
    register_backend(AttentionBackendEnum[name], f"{__name__}.{ours.__name__}")


def as_custom_op(plugin: Plugin, ours: Any) -> None:
    from vllm.model_executor.custom_op import op_registry_oot

    theirs = ours.__base__
    if other := op_registry_oot.get(theirs.__name__):
        plugin.give_up("indexer", f"another plugin has replaced {theirs.__name__} with {other.__name__}", faulty=False)
    else:
        theirs.register_oot(ours)
