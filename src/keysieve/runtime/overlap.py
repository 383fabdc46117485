"""Refusing outputs whose entries share memory with an input, with another output, or with each other.

Addresses differ on every call, so this is checked on every call: by comparing ranges, and closely only if those meet.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from keysieve.runtime.symbols import Operand, Staged, generate_step

Pairs = Sequence[tuple[str, str]]


def screen(operands: Mapping[str, Operand], written: Sequence[str], pairs: Pairs) -> Staged:
    """A quick test of a frame, which is false only if `check` would pass."""
    once, each, number = ["tangled = False"], [], {name: index for index, name in enumerate(operands)}
    for name, operand in operands.items():
        reach = sum(((size - 1) * step for size, step in zip(operand.shape, operand.strides, strict=True)), 0)
        once.append(f"extent{number[name]} = {(reach + 1) * operand.dtype.itemsize}")
        each.append(f"at{number[name]} = {operand.address.base}")
    tests = ["tangled"]
    for a, b in ((number[output], number[other]) for output, other in pairs):
        tests.append(f"(at{a} - at{b} < extent{b} and at{b} - at{a} < extent{a})")
    for name in written:
        axes = [(step, size) for step, size in zip(operands[name].strides, operands[name].shape, strict=True)]
        axes = [axis for axis in axes if axis[1] != 1]
        if all(isinstance(step, int) for step, _ in axes):
            axes.sort(key=lambda axis: -axis[0])
        for (outer, _), (inner, size) in itertools.pairwise([*axes, (1, 1)]):
            once.append(f"tangled |= {outer} < {inner * size}")
    return generate_step(once, [*each, f"return {' or '.join(tests)}"])()


def check(tensors: Mapping[str, Tensor], written: Sequence[str], pairs: Pairs) -> None:
    """Each of `written` must have memory of its own for each entry, and the two of each pair must lie apart."""
    for name in written:
        _check_entries(name, tensors[name])
    for output, other in pairs:
        _check_apart(output, tensors[output], other, tensors[other])


def check_outputs(outputs: Mapping[str, Tensor | None], inputs: Mapping[str, Tensor | None]) -> None:
    """For code around an operation, which hands it copies or views of these. Fake tensors have no address."""
    if torch.compiler.is_compiling():
        return
    others = [(name, value, *span(value)) for name, value in inputs.items() if _has_address(value)]
    for name, output in outputs.items():
        if _has_address(output):
            low, high = span(output)
            for other_name, other, other_low, other_high in others:
                if low < other_high and other_low < high:
                    _check_apart(name, output, other_name, other)
            if not output.is_contiguous():
                _check_entries(name, output)
            others.append((name, output, low, high))


def _has_address(value: Tensor | None) -> TypeGuard[Tensor]:
    return type(value) is Tensor or type(value) is torch.nn.Parameter


def span(value: Tensor) -> tuple[int, int]:
    """From its first address to past its last."""
    low = value.data_ptr()
    return low, low + (value.nbytes if value.is_contiguous() else _footprint(value)[0])


def _axes(value: Tensor) -> list[tuple[int, int]]:
    """(stride, size), innermost first."""
    return sorted((stride, size) for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1)


def _check_entries(name: str, value: Tensor) -> None:
    axes, reach, nested = _axes(value), 0, True
    for stride, size in axes:
        nested, reach = nested and stride > reach, reach + stride * (size - 1)
    if nested or not value.numel():
        return
    if axes[0][0] == 0:
        raise ValueError(f"{name} is a broadcast view; it takes a buffer with its own memory for each entry")
    offsets = torch.zeros(1, dtype=torch.int64, device="cpu")
    for stride, size in axes:
        offsets = (offsets[:, None] + stride * torch.arange(size, device="cpu")).flatten()
    if len(offsets.unique()) < len(offsets):
        raise ValueError(f"{name} has strides {value.stride()}, under which its entries overlap; they must not")


def _footprint(value: Tensor) -> tuple[int, int, int]:
    """In bytes: the whole extent, the outermost stride, and the extent of one step of that stride."""
    axes, unit = _axes(value), value.element_size()
    reaches = [stride * (size - 1) for stride, size in axes]
    return (1 + sum(reaches)) * unit, (axes[-1][0] if axes else 0) * unit, (1 + sum(reaches[:-1])) * unit


def _check_apart(name: str, output: Tensor, other_name: str, other: Tensor) -> None:
    """Column slices of one buffer count as apart."""
    if not output.numel() or not other.numel() or output.is_meta:
        return
    (own_extent, own_step, own_line), (extent, step, line) = _footprint(output), _footprint(other)
    gap = other.data_ptr() - output.data_ptr()
    side_by_side = own_step == step > 0 and own_line <= gap % step <= step - line
    if -extent < gap < own_extent and not side_by_side:
        raise ValueError(f"{name} shares memory with {other_name}; it takes a buffer of its own")
