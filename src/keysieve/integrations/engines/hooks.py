"""Putting our functions in the place of an engine's, and handing back the calls that we cannot serve."""

import functools
import inspect
import logging
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from keysieve.errors import Unsupported, UnsupportedValue

STAGES = ("topk", "indexer", "attention")
_MARK = "_keysieve_hook"

Function = Callable[..., Any]


@dataclass(frozen=True)
class Hook:
    """`ours` has the target's parameters, after a first for the engine's own function if `wraps`."""

    stage: str
    target: str  # "module:attribute", or "module:Class.method"
    ours: Function
    wraps: bool = False
    decorator: str | None = None  # the engine's own on the target, which must stay outermost

    def locate(self) -> tuple[Any, str]:
        """The target's owner and name. Raises if it has moved, or takes other parameters than `ours`."""
        module, path = self.target.split(":")
        holder, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{holder}")
        theirs = list(inspect.signature(getattr(owner, name)).parameters)
        expected = list(inspect.signature(self.ours).parameters)[self.wraps :]
        if theirs != expected:
            raise TypeError(f"it takes ({', '.join(theirs)}), where keysieve expects ({', '.join(expected)})")
        if self.decorator:
            pkgutil.resolve_name(self.decorator), getattr(owner, name).__wrapped__
        return owner, name


def parse_stages(setting: str) -> set[str]:
    stages = {name.strip() for name in setting.split(",")} - {""}
    if unknown := stages - {"all", *STAGES}:
        raise ValueError(
            f"KEYSIEVE_PLUGIN names {', '.join(sorted(unknown))}; it takes all, or some of {','.join(STAGES)}"
        )
    return set(STAGES) if "all" in stages else stages


def _check_gpu() -> None:
    """Elsewhere the engines use other cache layouts, and their own kernels are faster than our portable path."""
    if torch.cuda.is_initialized() and (torch.version.hip or torch.cuda.get_device_capability() != (9, 0)):
        raise UnsupportedValue(f"the GPU is {torch.cuda.get_device_name()}; the plugins serve only Hopper")


def _guarded(hook: Hook, theirs: Function, log: logging.Logger) -> Function:
    """Our operations refuse before they launch anything, so the engine's function can still take the call.

    Only `Unsupported` hands it back. Any other error is a fault, which must not hide behind a warning.
    """
    ours, warned = functools.partial(hook.ours, theirs) if hook.wraps else hook.ours, False

    @functools.wraps(theirs)
    def call(*arguments: Any, **keywords: Any) -> Any:
        nonlocal warned
        try:
            _check_gpu()
            return ours(*arguments, **keywords)
        except Unsupported as refusal:
            if not warned:
                warned = True
                log.warning("keysieve leaves some calls of %s to the engine: %s", hook.target, refusal)
        return theirs(*arguments, **keywords)

    return call


def _replace(engine: str, hook: Hook, owner: Any, name: str, log: logging.Logger) -> None:
    old = getattr(owner, name)
    if getattr(old, _MARK, False):
        return
    new = (
        pkgutil.resolve_name(hook.decorator)(_guarded(hook, old.__wrapped__, log))
        if hook.decorator
        else _guarded(hook, old, log)
    )
    setattr(new, _MARK, True)
    setattr(owner, name, new)
    for module_name, module in list(sys.modules.items()):  # those that have already imported it by name
        if module_name.partition(".")[0] == engine and vars(module).get(name) is old:
            setattr(module, name, new)
    log.info("keysieve replaced %s (%s)", hook.target, hook.stage)


def install(engine: str, hooks: Sequence[Hook], setting: str) -> None:
    """Replaces the targets of the stages that `setting` names: all of them, or if any has moved, none."""
    log, stages, found = logging.getLogger(f"{engine}.keysieve"), parse_stages(setting), []
    log.setLevel(logging.INFO)
    if not log.hasHandlers():  # an engine may load its plugins before it configures logging
        log.addHandler(logging.StreamHandler())
    for hook in hooks:
        if hook.stage in stages:
            try:
                found.append((hook, *hook.locate()))
            except Exception as cause:  # importing an engine's module can raise anything
                log.warning("keysieve replaced nothing, as this %s has moved %s: %s", engine, hook.target, cause)
                return
    for hook, owner, name in found:
        _replace(engine, hook, owner, name, log)
