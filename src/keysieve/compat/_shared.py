"""What the adapters have in common."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Hashable
from numbers import Integral
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from keysieve.errors import UnsupportedValue
from keysieve.ops.autograd.refusal import refuse
from keysieve.ops.topk.api import PEERS_TOPK
from keysieve.results import Selection
from keysieve.runtime import checks

Function = TypeVar("Function", bound=Callable[..., Any])


def drop_in(
    core: dict[str, str],
    keywords: dict[str, str] | None = None,
    *,
    unread: dict[str, tuple[object, ...]] | None = None,
    by_type: dict[type, str] | None = None,
) -> Callable[[Function], Function]:
    """Gives a function its peer's names.

    Args:
        core: for the arguments that it passes on unchecked, our operations' names and then its own. Errors use those.
        keywords: other spellings of its parameters, and then its own.
        unread: keywords that only some of the peer's builds have, and the values of each that we serve.
        by_type: the optional parameters, where the builds order them differently. A value's type then tells them apart.
    """
    spellings, extras = keywords or {}, unread or {}
    foreign = frozenset([*spellings, *extras])
    # An error names its argument first, and another one after "with".
    named = re.compile(rf"(?:^|(?<=memory with ))({'|'.join(map(re.escape, core))})(?![\w.])")

    def decorate(function: Function) -> Function:
        parameters, name = list(inspect.signature(function).parameters), function.__name__

        leading = min([parameters.index(one) for one in (by_type or {}).values()], default=sys.maxsize)

        def respell(options: dict[str, Any]) -> None:
            for other in foreign & options.keys():
                if other in extras:
                    only(other, options.pop(other), *extras[other])
                else:
                    _give(options, spellings[other], options.pop(other), other)

        def without_gradients(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
            """The peers have none either, but do not say so."""
            with torch.no_grad():
                result = function(*arguments, **options)
            parts = result if isinstance(result, tuple) else (result,)
            floats = [part for part in parts if part is not None and part.is_floating_point()]
            if not floats:
                return result
            tied = refuse(name, dict(zip(parameters, arguments, strict=False)) | options, *floats)
            parts = tuple(tied.pop(0) if part is not None and part.is_floating_point() else part for part in parts)
            return parts if isinstance(result, tuple) else parts[0]

        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            if options and not foreign.isdisjoint(options):
                respell(options)
            if by_type and len(arguments) > leading:
                for value in arguments[leading:]:
                    own = (
                        by_type.get(type(value))
                        or by_type[int if isinstance(value, Integral) and int in by_type else object]
                    )
                    _give(options, own, value, "an argument by position")
                arguments = arguments[:leading]
            try:
                if torch.is_grad_enabled():  # `wanted`, without the cost of a call
                    for one in (*arguments, *options.values()) if options else arguments:
                        if one is not None and getattr(one, "requires_grad", False):
                            return without_gradients(arguments, options)
                return function(*arguments, **options)
            except (TypeError, ValueError) as error:
                if core and error.args and isinstance(error.args[0], str):
                    error.args = (named.sub(lambda found: core[found[1]], error.args[0]), *error.args[1:])
                raise

        return cast(Function, call)

    return decorate


def _give(options: dict[str, Any], name: str, value: Any, given_as: str) -> None:
    if name in options:
        raise TypeError(f"{given_as} and {name} are one argument; it takes only one of them")
    options[name] = value


def only(name: str, value: object, *served: object) -> None:
    """Refuses an option unless it has one of the values that we serve."""
    if not isinstance(value, Hashable) or isinstance(value, Tensor) or value not in served:
        got = repr(value) if isinstance(value, (int, float, str, torch.dtype)) else "given"
        raise UnsupportedValue(f"{name} is {got}; keysieve serves only {' or '.join(map(repr, served))}")


def pair(name: str, value: object, parts: str) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} is a {type(value).__name__}; it takes a pair {parts}")
    return value[0], value[1]


def peers_topk(
    scores: Tensor,
    k: int,
    out: Selection,
    lengths: Tensor,
    starts: Tensor | None = None,
    *,
    paging: tuple[Tensor | None, int, Tensor | None] = (None, 1, None),
    offsets: Tensor | None = None,
    release_early: bool = True,
) -> None:
    """`topk`, with each row's offset added to its positions. `paging` is the table, the page size and the requests."""
    PEERS_TOPK.run(scores, k, lengths, starts, *paging, None, None, 0, out, offsets, release_early)


def check_offsets(name: str, offsets: Tensor, scores_name: str, scores: Tensor) -> None:
    checks.tensor(scores_name, scores, ("rows", "width"), checks.FLOATS)
    checks.tensor(name, offsets, scores.shape[:1], (torch.int32,), scores.device)
