"""The kernels that some calls take, and names for them."""

import functools
from collections.abc import Callable
from typing import Any

from keysieve import explain
from keysieve.runtime.compiler import Kernel
from keysieve.runtime.launch import Launch
from keysieve.runtime.observe import recording

_REFERENCE = dict.fromkeys(("score", "select", "attend"), "PyTorch reference")


def launches_by_kernel(call: Callable[[], object], at_any_size: bool = False) -> dict[Kernel, Launch]:
    """The kernels that `call` would launch, or that calls like it could. It launches none."""
    with recording(within_functions=True) as seen:
        call()
    if at_any_size:
        return {launch.kernel: launch for planned, _ in seen for launch in planned.resolved.chooser.variants()}
    return {launch.kernel: launch for planned, _ in seen for _, launch, _ in planned.choice.steps if launch}


def kernel_names(*calls: functools.partial[Any], gpu: str | None = None) -> dict[str, str]:
    """By stage, with why the last back end before the portable one does not serve a call."""
    names: dict[str, str] = {}
    for call in calls:
        found = explain(call.func, *call.args, gpu=gpu, **call.keywords)
        if found.backend == "reference":
            return _REFERENCE
        names |= found.kernels
        if found.backend == "portable" and found.declined:
            name, why = found.declined.popitem()
            names[f"{found.operation}, not {name}"] = why
    return names
