"""The kernels that some calls take, and names for them."""

import functools
from collections.abc import Callable
from typing import Any

from keysieve import explain
from keysieve.runtime.compiler import Kernel
from keysieve.runtime.launch import Launch
from keysieve.runtime.observe import observing
from keysieve.runtime.operation import Planned

_REFERENCE = dict.fromkeys(("score", "select", "attend"), "PyTorch reference")


def launches_by_kernel(call: Callable[[], object], at_any_size: bool = False) -> dict[Kernel, Launch]:
    """The kernels that `call` would launch, or that calls like it could. It launches none."""
    found: dict[Kernel, Launch] = {}

    def note(planned: Planned, _: object) -> bool:
        launches = planned.resolved.prepared.variants() if at_any_size else [one for _, one, _ in planned.steps if one]
        found.update({launch.kernel: launch for launch in launches})
        return False

    with observing(note):
        call()
    return found


def kernel_names(*calls: functools.partial[Any]) -> dict[str, str]:
    """By stage, with why a faster back end does not serve a call."""
    names: dict[str, str] = {}
    for call in calls:
        found = explain(call.func, *call.args, **call.keywords)
        if found.backend == "reference":
            return _REFERENCE
        names |= found.kernels | {f"{found.operation}, not {name}": why for name, why in found.declined.items()}
    return names
