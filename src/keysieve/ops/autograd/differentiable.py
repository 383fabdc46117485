"""An operation and its gradients, as two torch operators. torch.compile sees neither from the inside."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from keysieve.runtime import checks
from keysieve.runtime.backends import Backend
from keysieve.runtime.operation import Operation, define
from keysieve.runtime.overwrites import Watch
from keysieve.runtime.refusal import refusal
from keysieve.runtime.signature import Arguments, Array, Group, Leaf, Option, Signature


class Differentiable:
    """For an operation whose last parameter is `out`, a group of tensors.

    Its backward pass is an operation too. That takes the same arguments, then `d_out`, and then `grads`: a flat buffer
    or None for each tensor of the parameters `wrt`, under a name such as `cache_k`.

    Args:
        allocate: takes the arguments before `out`, and gives that.
        backends: of the backward pass.
    """

    def __init__(
        self,
        operation: Operation,
        allocate: Callable[[Arguments], tuple[Tensor, ...]],
        wrt: Sequence[str],
        backends: Sequence[Backend],
    ) -> None:
        *inputs, (_, out) = operation.signature.parameters.items()
        assert isinstance(out, Group)
        self.operation, self._allocate, self._signature, name = (
            operation,
            allocate,
            Signature(dict(inputs)),
            operation.name,
        )
        self._paths, self._results, leaves = list(self._signature.leaves), len(out.members), self._signature.schema()
        self._wrt = {
            index: path.replace(".", "_")
            for index, (path, leaf) in enumerate(self._signature.leaves.items())
            if path.partition(".")[0] in wrt and not isinstance(leaf, Option)
        }
        flat: dict[str, Leaf] = {one: Array(f"{one}_size", optional=True, written=True) for one in self._wrt.values()}
        read = Group(out.kind, {one: Array(leaf.axes) for one, leaf in out.members.items() if isinstance(leaf, Array)})
        more = {"out": read, "d_out": read, "grads": Group(SimpleNamespace, flat)}
        self._out, self._backward = (
            out.kind,
            Operation(f"{name}_backward", dict(inputs) | more, None, backends, operator=False),
        )
        operation.explain_backward = self._explain_backward
        self.forward_operator = define(
            f"{name}_forward",
            f"({leaves}) -> ({', '.join(['Tensor'] * self._results)})",
            self._run_forward,
            lambda *leaves: tuple(allocate(self._named(leaves))),
            self._save,
            self._gradients,
        )
        self.backward_operator = define(
            f"{name}_backward",
            f"(Tensor[] results, Tensor[] d_results, int[] asked, {leaves}) -> Tensor[]",
            self._run_backward,
            lambda _, __, asked, *leaves: [leaves[index].new_empty(leaves[index].shape) for index in asked],
        )

    def __call__(self, *arguments: Any) -> tuple[Tensor, ...]:
        """They have been checked."""
        leaves = zip(self._signature.leaves.values(), self._signature.flatten(arguments), strict=True)
        results: tuple[Tensor, ...] = self.forward_operator(*[_as_schema_takes(*pair) for pair in leaves])
        return results

    def _named(self, leaves: Sequence[Any]) -> Arguments:
        return self._signature.Arguments(*self._signature.unflatten(leaves))

    def _run_forward(self, *leaves: Any) -> tuple[Tensor, ...]:
        args = self._named(leaves)
        with torch.no_grad(), torch.autocast(leaves[0].device.type, enabled=False):
            results = self._allocate(args)
            self.operation.run(*args, results, dispatched=True)
        return tuple(results)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.watch = Watch(zip(self._paths, inputs, strict=True))
        ctx.options = {index: one for index, one in enumerate(inputs) if not isinstance(one, Tensor)}
        tensors = [one.clone() if one.is_inference() else one for one in inputs if isinstance(one, Tensor)]
        ctx.save_for_backward(*output, *tensors)

    def _gradients(self, ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.watch.check()
        saved = ctx.saved_tensors
        results, tensors = list(saved[: self._results]), iter(saved[self._results :])
        d_results = [
            result.new_zeros(()).expand(result.shape) if one is None else one
            for one, result in zip(given, results, strict=True)
        ]
        leaves = [ctx.options[index] if index in ctx.options else next(tensors) for index in range(len(self._paths))]
        asked = [index for index, needed in enumerate(ctx.needs_input_grad) if needed]
        with torch.no_grad():
            found = self.backward_operator(results, d_results, asked, *leaves)
        if torch.is_grad_enabled():
            zero = refusal("keysieve has no second derivatives", [*saved, *d_results], results[0].device)
            found = [one + zero for one in found]
        by_index = dict(zip(asked, found, strict=True))
        return tuple(by_index.get(index) for index in range(len(leaves)))

    def _run_backward(
        self, results: list[Tensor], d_results: list[Tensor], asked: list[int], *leaves: Any
    ) -> list[Tensor]:
        with torch.autocast(leaves[0].device.type, enabled=False):
            return self._gradients_of(results, d_results, asked, leaves)

    def _gradients_of(
        self, results: Sequence[Tensor], d_results: Sequence[Tensor], asked: Sequence[int], leaves: Sequence[Any]
    ) -> list[Tensor]:
        found, grads = [], dict.fromkeys(self._wrt.values())
        for index in asked:
            if (like := leaves[index]).dtype == checks.FP8:
                raise RuntimeError(
                    f"keysieve has no gradient for {self._paths[index]}, which is float8_e4m3fn; detach it"
                )
            found.append((like.new_empty if len(results[0]) else like.new_zeros)(like.shape))  # no rows, no launch
            grads[self._wrt[index]] = found[-1].view(-1)
        states = self._out(*results), self._out(*d_results)
        self._backward.run(*self._named(leaves), *states, SimpleNamespace(**grads), dispatched=True)
        return found

    def _explain_backward(self, args: Arguments) -> None:
        leaves = self._signature.flatten(args[:-1])
        asked = [index for index in self._wrt if leaves[index] is not None and leaves[index].requires_grad]
        self._gradients_of(args.out, args.out, asked, leaves)


def _as_schema_takes(leaf: Leaf, value: Any) -> Any:
    """The checks also pass numpy's numbers, and None for False."""
    if not isinstance(leaf, Option) or type(value) is leaf.kind or isinstance(value, torch.SymInt):
        return value
    return None if value is None and leaf.kind is not bool else leaf.kind(value)
