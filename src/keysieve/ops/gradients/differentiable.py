"""An operation and its gradients, as two torch operators. torch.compile sees neither from the inside."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keysieve.runtime import checks
from keysieve.runtime.operation import Operation, define
from keysieve.runtime.overwrites import Watch
from keysieve.runtime.refusal import refusal
from keysieve.runtime.signature import Group, Leaf, Option, Signature

Gradients = dict[str, Tensor]  # by the path of a parameter, such as "cache.k"


class Differentiable(ABC):
    """For an operation whose last parameter is `out`, a group of tensors. The methods get the others by name."""

    @abstractmethod
    def allocate(self, **arguments: Any) -> tuple[Tensor, ...]:
        """The operation's `out`."""

    @abstractmethod
    def backward(
        self, results: Sequence[Tensor], d_results: Sequence[Tensor], asked: Sequence[str], **arguments: Any
    ) -> Gradients:
        """At least those `asked` for, in any dtype, and in any shape that can be viewed as their parameters'."""

    def __init__(self, operation: Operation) -> None:
        *inputs, (_, out) = operation.signature.parameters.items()
        assert isinstance(out, Group)
        self.operation, self._signature, name = operation, Signature(dict(inputs)), operation.name
        self.names, self._results = list(self._signature.parameters), len(out.members)
        self._paths, leaves = list(self._signature.leaves), self._signature.schema()
        self._forward_operator = define(
            f"{name}_forward",
            f"({leaves}) -> ({', '.join(['Tensor'] * self._results)})",
            self._run_forward,
            lambda *leaves: tuple(self.allocate(**self._named(leaves))),
            self._save,
            self._gradients,
        )
        self._backward_operator = define(
            f"{name}_backward",
            f"(Tensor[] results, Tensor[] d_results, int[] asked, {leaves}) -> Tensor[]",
            self._run_backward,
            lambda _, __, asked, *leaves: [leaves[index].new_empty(leaves[index].shape) for index in asked],
        )

    def __call__(self, *arguments: Any) -> tuple[Tensor, ...]:
        """They have been checked."""
        leaves = zip(self._signature.leaves.values(), self._signature.flatten(arguments), strict=True)
        results: tuple[Tensor, ...] = self._forward_operator(*[_as_schema_takes(*pair) for pair in leaves])
        return results

    def _named(self, leaves: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, self._signature.unflatten(leaves), strict=True))

    def _run_forward(self, *leaves: Any) -> tuple[Tensor, ...]:
        arguments = self._named(leaves)
        with torch.no_grad(), torch.autocast(leaves[0].device.type, enabled=False):
            results = self.allocate(**arguments)
            self.operation.run(*arguments.values(), results, dispatched=True)
        return tuple(results)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.watch = Watch(zip(self._paths, inputs, strict=True))
        ctx.options = {index: one for index, one in enumerate(inputs) if not isinstance(one, Tensor)}
        tensors = [one.clone() if one.is_inference() else one for one in inputs if isinstance(one, Tensor)]
        ctx.save_for_backward(*output, *tensors)

    def _gradients(self, ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        ctx.watch.check()
        saved = ctx.saved_tensors
        results, tensors = list(saved[: self._results]), iter(saved[self._results :])
        leaves = [ctx.options[index] if index in ctx.options else next(tensors) for index in range(len(self._paths))]
        asked = [index for index, needed in enumerate(ctx.needs_input_grad) if needed]
        with torch.no_grad():
            found = self._backward_operator(results, list(d_results), asked, *leaves)
        if torch.is_grad_enabled():
            zero = refusal("keysieve has no second derivatives", [*saved, *d_results], results[0].device)
            found = [one + zero for one in found]
        by_index = dict(zip(asked, found, strict=True))
        return tuple(by_index.get(index) for index in range(len(leaves)))

    def _run_backward(
        self, results: list[Tensor], d_results: list[Tensor], asked: list[int], *leaves: Any
    ) -> list[Tensor]:
        inputs = {self._paths[index]: leaves[index] for index in asked}
        for path, one in inputs.items():
            if one.dtype == checks.FP8:
                raise RuntimeError(f"keysieve has no gradient for {path}, which is float8_e4m3fn; detach it")
        with torch.autocast(leaves[0].device.type, enabled=False):
            found = self.backward(results, d_results, list(inputs), **self._named(leaves))
        return [found[path].to(one.dtype).reshape(one.shape).contiguous() for path, one in inputs.items()]


def _as_schema_takes(leaf: Leaf, value: Any) -> Any:
    """The checks also pass numpy's numbers, and None for False."""
    if not isinstance(leaf, Option) or type(value) is leaf.kind or isinstance(value, torch.SymInt):
        return value
    return None if value is None and leaf.kind is not bool else leaf.kind(value)
