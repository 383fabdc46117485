"""`explain`."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from keysieve.runtime import device as devices
from keysieve.runtime.backends import HostFunction
from keysieve.runtime.gpu import Gpu, pretending
from keysieve.runtime.observe import recording
from keysieve.runtime.operation import Planned
from keysieve.runtime.signature import Arguments
from keysieve.runtime.symbols import Frame

Function = TypeVar("Function", bound=Callable[..., Any])
_EXPLAINABLE: set[Callable[..., Any]] = set()


def explainable(function: Function) -> Function:
    """Declares that a public function runs one `Operation`, and launches nothing else."""
    _EXPLAINABLE.add(function)
    return function


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What a call would run. The wording of its texts may change between releases.

    Attributes:
        operation: the function's name.
        backend: the back end that serves the call.
        kernels: the kernels of each stage, in order.
        launches: how many of ours there are in all. Where lengths decide that, it is for full requests.
        copies: the arguments that are copied, because a kernel cannot take their layout.
        declined: why each faster back end does not serve the call.
        backward: the same for its backward pass, if autograd would follow the call.
    """

    operation: str
    backend: str
    kernels: dict[str, str]
    launches: int
    copies: tuple[str, ...]
    declined: dict[str, str]
    backward: "Explanation | None" = None

    def __str__(self) -> str:
        launches = f"{self.launches} kernel launch{'' if self.launches == 1 else 'es'}"
        lines = [f"{self.operation} takes the {self.backend} back end, with {launches}."]
        lines += [f"  {stage}: {kernel}" for stage, kernel in self.kernels.items()]
        lines += [f"  It copies {name}, whose layout the kernel cannot take." for name in self.copies]
        lines += [f"  Not {backend}: {reason}." for backend, reason in self.declined.items()]
        return "\n".join(lines + ([] if self.backward is None else [str(self.backward)]))


def explain(operation: Callable[..., Any], /, *args: Any, gpu: str | None = None, **kwargs: Any) -> Explanation:
    """Says which kernels `operation(*args, **kwargs)` runs, forward and backward, and why not faster ones.

    It compiles, launches and writes nothing, and raises what the call would.

    Args:
        operation: one of keysieve's operations, or a cache's `write`.
        gpu: an architecture, such as "sm_80". The answer is then for a typical card of it, wherever the tensors are.
    """
    if not callable(operation) or inspect.unwrap(getattr(operation, "__func__", operation)) not in _EXPLAINABLE:
        got = getattr(operation, "__qualname__", f"a {type(operation).__name__}")
        raise TypeError(f"operation is {got}; it takes one of keysieve's operations, or a cache's write")
    card = None if gpu is None else Gpu.named(gpu)
    with pretending(card), recording() as seen, torch.no_grad():
        operation(*args, **kwargs)
    if not seen:
        raise TypeError("the tensors are fake or traced; explain takes real ones")
    ((planned, frame),) = seen
    forward, name = planned.resolved.operation, operation.__qualname__
    with pretending(card or devices.gpu_of(planned.resolved.call.device)):
        found, leaves = _explanation(name, planned, frame), forward.signature.flatten(frame.arguments)
        followed = torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in leaves)
        if forward.explain_backward is None or not followed or kwargs.get("out") is not None:
            return found
        with recording() as seen, torch.no_grad():
            forward.explain_backward(_hollow(planned, frame))
        return dataclasses.replace(found, backward=_explanation(f"{name}'s backward pass", *seen[0]))


def _hollow(planned: Planned, frame: Frame) -> Arguments:
    """The call's arguments for a dry run: on a GPU as meta tensors, which take no memory and no time."""
    signature = planned.resolved.operation.signature
    leaves = signature.flatten(frame.arguments)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and planned.resolved.call.gpu is not None:
            like = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
            leaves[index] = like.requires_grad_(leaf.requires_grad)
    return signature.Arguments(*signature.unflatten(leaves))


def _explanation(name: str, planned: Planned, frame: Frame) -> Explanation:
    backend, declined, call, prepared, steps = planned.choice
    if steps and isinstance(prepared, HostFunction) and prepared.launches:
        with recording() as inside, torch.no_grad():
            prepared.function(_hollow(planned, frame))
        steps = [step for inner, _ in inside for step in inner.choice.steps]
    launches = [(launch, plan) for _, launch, plan in steps if launch is not None]
    stages: dict[str, dict[str, str]] = {}
    for launch, plan in launches:
        text = f"{launch.kernel.name} ({launch.kernel.language})" + (f", {plan.describe()}" if plan else "")
        stages.setdefault(launch.stage, {}).setdefault(launch.kernel.name, text)
        stages |= {stage: {"": note} for stage, note in launch.notes.items()}
    kernels = {stage: "; ".join(texts.values()) for stage, texts in stages.items()}
    return Explanation(name, backend, kernels, len(launches), tuple(call.copies.dtypes), dict(declined))
