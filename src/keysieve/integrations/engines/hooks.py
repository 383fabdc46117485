"""Putting our functions in the place of an engine's."""

import ast
import functools
import inspect
import pkgutil
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from keysieve.integrations.engines import plugin as plugins
from keysieve.integrations.engines.plugin import Function, NotServed, Plugin

_MARK, _START_UP = "_keysieve_hook", "start-up"


@dataclass(frozen=True)
class Hook:
    """`ours` has the target's parameters.

    Attributes:
        target: "module:attribute", or "module:Class.method".
        decorator: the engine's own on the target, which must stay outermost.
        register: gives the engine a subclass with our method, through an extension point. Without it we patch.
        around_theirs: adapts the engine's function, for the calls that go back to it.
        needs: the engine's other names that `ours` uses, written as `target` is. A class' may be fields.
        outputs: takes the same arguments in a trial, and declares what to compare. Without it, `ours` does.
    """

    stage: str
    target: str
    ours: Function
    decorator: str | None = None
    register: Callable[[Plugin, type], None] | None = None
    around_theirs: Callable[[Function], Function] = lambda theirs: theirs
    needs: Sequence[str] = ()
    outputs: Callable[..., None] | None = None

    def locate(self) -> tuple[Any, str]:
        """The target's owner and name. Raises if it has moved, or takes other parameters than `ours`."""
        owner, name = _owner_of(self.target)
        theirs = list(inspect.signature(getattr(owner, name)).parameters)
        expected = list(inspect.signature(self.ours).parameters)
        if theirs != expected:
            raise TypeError(f"it takes ({', '.join(theirs)}), where keysieve expects ({', '.join(expected)})")
        if self.decorator:
            pkgutil.resolve_name(self.decorator), getattr(owner, name).__wrapped__
        for needed in self.needs:
            if not exists(needed):
                raise AttributeError(f"it lacks {needed}")
        return owner, name


def exists(target: str) -> bool:
    """A class also has its annotated fields, and what its methods assign."""
    owner, name = _owner_of(target)
    kinds = owner.__mro__ if isinstance(owner, type) else ()
    return hasattr(owner, name) or any(name in _fields_of(kind) for kind in kinds)


@functools.cache
def _fields_of(kind: type) -> set[str]:
    """From its source, since another plugin may have wrapped its methods."""
    try:
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    except (OSError, TypeError):  # a built-in class, or one made at run time
        return set()
    stored = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    return stored | set(inspect.get_annotations(kind))


def _owner_of(target: str) -> tuple[Any, str]:
    module, path = target.split(":")
    holder, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{holder}"), name


def names(holder: str, members: str) -> list[str]:
    """For `Hook.needs`: the space-separated `members` of "module:" or "module:Class"."""
    return [f"{holder}{'' if holder.endswith(':') else '.'}{member}" for member in members.split()]


def _replace(plugin: Plugin, hook: Hook, owner: Any, name: str) -> None:
    old = getattr(owner, name)
    theirs = hook.around_theirs(old.__wrapped__ if hook.decorator else old)
    new = plugin.guard(hook.stage, hook.target, hook.ours, theirs, hook.outputs)
    if hook.decorator:
        new = pkgutil.resolve_name(hook.decorator)(new)
    if hook.register:
        hook.register(plugin, type(f"Keysieve{owner.__name__}", (owner,), {name: new, "__module__": __name__}))
        return
    setattr(owner, name, new)
    for module_name, module in list(sys.modules.items()):  # those that have already imported it by name
        if module_name.partition(".")[0] == plugin.engine and vars(module).get(name) is old:
            setattr(module, name, new)


def install(plugin: Plugin, hooks: Sequence[Hook], on_any_gpu: bool = False) -> None:
    """Replaces a stage's targets: all of them, or if any has moved, none. The process must have chosen its GPU."""
    if plugins.active is not None:
        return
    plugins.active = plugin
    # Elsewhere the engines use other cache layouts, or have kernels of their own for that GPU.
    if (
        not on_any_gpu
        and torch.cuda.is_initialized()
        and (torch.version.hip or torch.cuda.get_device_capability() != (9, 0))
    ):
        for stage in sorted(plugin.settings.stages):
            reason = f"the GPU is {torch.cuda.get_device_name()}, on which the plugin does not serve this model"
            plugin.give_up(stage, reason, faulty=False)
    found = []
    for hook in hooks:
        if plugin.is_on(hook.stage):
            try:
                found.append((hook, *hook.locate()))
            except Exception as cause:  # importing an engine's module can raise anything
                plugin.give_up(hook.stage, f"this {plugin.engine} has moved {hook.target}: {cause}")
    for hook, owner, name in found:
        if plugin.is_on(hook.stage):
            _replace(plugin, hook, owner, name)


def wrap_once(target: str, wrap: Callable[[Function], Function]) -> None:
    """Replaces `target` with `wrap(target)`. A process may load its plugins several times."""
    owner, name = _owner_of(target)
    if not getattr(theirs := getattr(owner, name), _MARK, False):
        ours = functools.wraps(theirs)(wrap(theirs))
        setattr(ours, _MARK, True)
        setattr(owner, name, ours)


def follow(plugin: Plugin, target: str, what: str, wrap: Callable[[Function], Function]) -> None:
    """`wrap_once`, with a warning if the target is gone. Without a way into the start-up, nothing will be served."""
    try:
        wrap_once(target, wrap)
    except Exception as cause:
        plugin.log.warning("keysieve cannot follow %s, as this %s has moved %s: %s", what, plugin.engine, target, cause)
        if what == _START_UP and plugin.settings.strict:
            raise NotServed(f"KEYSIEVE_STRICT is set, and this {plugin.engine} has moved {target}") from cause


def after(plugin: Plugin, target: str, then: Callable[[Any], object], what: str = _START_UP) -> None:
    """Calls `then(self)` whenever the method `target` returns."""

    def wrap(method: Function) -> Function:
        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            result = method(self, *arguments, **keywords)
            then(self)
            return result

        return call

    follow(plugin, target, what, wrap)
