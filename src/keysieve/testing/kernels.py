"""Names for the kernels that some calls take."""

import functools
from typing import Any

from keysieve import explain

_REFERENCE = dict.fromkeys(("score", "select", "attend"), "PyTorch reference")


def kernel_names(*calls: functools.partial[Any]) -> dict[str, str]:
    """By stage, with why a faster back end does not serve a call."""
    names: dict[str, str] = {}
    for call in calls:
        found = explain(call.func, *call.args, **call.keywords)
        if found.backend == "reference":
            return _REFERENCE
        names |= found.kernels | {f"{found.operation}, not {name}": why for name, why in found.declined.items()}
    return names
