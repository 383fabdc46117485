"""Making a launch opaque to torch.compile without slowing eager calls."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch

P = ParamSpec("P")
_LIBRARY = torch.library.Library("keysieve", "DEF")


def operator(*, writes: tuple[str, ...]) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Registers a function that fills the tensors named in `writes` as a torch operator.

    Traced calls go through the operator. Eager calls skip the dispatcher. Neither records gradients.
    """

    def register(function: Callable[P, None]) -> Callable[P, None]:
        name = function.__name__.lstrip("_")

        @functools.wraps(function)
        def run(*arguments: Any, **keywords: Any) -> None:
            if not torch.is_grad_enabled():
                return function(*arguments, **keywords)
            with torch.no_grad():
                return function(*arguments, **keywords)

        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=writes))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"keysieve::{name}", lambda *_, **__: None, lib=_LIBRARY)
        traced = getattr(torch.ops.keysieve, name).default

        def call(*arguments: P.args, **keywords: P.kwargs) -> None:
            (traced if torch.compiler.is_compiling() else run)(*arguments, **keywords)

        return call

    return register
