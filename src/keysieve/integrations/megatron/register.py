"""Adding "keysieve" to the values of `dsa_kernel_backend`, whose lists in Megatron are closed."""

import functools
import typing
from collections.abc import Callable
from typing import Any

from keysieve.integrations.megatron import hooks
from keysieve.runtime import checks

NAME = "keysieve"
_NEEDS = "keysieve.integrations.megatron needs megatron-core 0.21 or later"


def enable(*, batch_invariant: bool = False) -> None:
    """Lets a config have `dsa_kernel_backend="keysieve"`. Call it on every rank, before the config is made or parsed.

    Args:
        batch_invariant: give a token's attention the same bits as in any batch of a server that sets it too.
    """
    checks.flag("batch_invariant", batch_invariant)
    try:
        _register()
    except (ImportError, AttributeError, KeyError) as error:
        raise ImportError(f"{_NEEDS}: {error!r}") from error
    hooks.OPTIONS["batch_invariant"] = bool(batch_invariant)


@functools.cache
def _register() -> None:
    """All that it changes is looked up first, so a Megatron that lacks a part stays as it was."""
    from megatron.core.transformer import transformer_config as configs
    from megatron.core.transformer.experimental_attention_variant import dsa_kernels

    config, validate = configs.TransformerConfig, configs._validate_dsa_kernel_backend_dependencies
    field, modules = config.__dataclass_fields__["dsa_kernel_backend"], dsa_kernels._BACKEND_MODULE_NAME_BY_BACKEND

    modules[NAME] = hooks.__name__
    configs._validate_dsa_kernel_backend_dependencies = lambda name: None if name == NAME else validate(name)
    config.__post_init__ = _leaving_other_variants(config.__post_init__)
    names = (name for part in typing.get_args(field.type) for name in typing.get_args(part))
    field.type = typing.Literal[(*names, NAME)] | None  # the command line takes its choices from that


def _leaving_other_variants(post_init: Callable[[Any], None]) -> Callable[[Any], None]:
    """They call no hook, and would take any fused back end's name for cuDNN's."""

    @functools.wraps(post_init)
    def wrapped(config: Any) -> None:
        is_v4 = config.experimental_attention_variant == "dsv4_hybrid"
        if config.dsa_kernel_backend == NAME and (is_v4 or not config.multi_latent_attention):
            variant = "dsv4_hybrid" if is_v4 else "attention without multi_latent_attention"
            hooks.report("the whole layer", f"Megatron has no hooks for {variant}, so it takes its default back end")
            config.dsa_kernel_backend = None
        post_init(config)

    return wrapped
