"""What a prepared launch knows of its calls: constants, and symbols for what differs between them.

A `Value` is Python source that computes an integer from a layout's `Sizes`, `s`, and is evaluated once for that layout.
An `Address` also reads the call's `Frame`, `f`. `generate` turns such source into straight-row functions.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Union

import torch

VECTOR_BYTES = 16


class _Record:
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


class Sizes(_Record):
    """The named sizes of a call, and its tensors' strides."""


class Frame(_Record):
    """The addresses of one call. A `Signature` fills it in, and the call's steps add their scratch."""


# Takes a layout's sizes, and returns what runs on each of its calls.
Staged = Callable[[Sizes], Callable[[Frame], Any]]
Int = Union[int, "Value"]


class Value:
    """An integer that differs between layouts, and is always a multiple of `multiple`."""

    def __init__(self, code: str, multiple: int = 1) -> None:
        self.code, self.multiple = code, multiple

    def __str__(self) -> str:
        return self.code

    def __add__(self, other: Int) -> "Value":
        return self if other == 0 else Value(f"({self} + {other})", math.gcd(self.multiple, multiple_of(other)))

    def __sub__(self, other: int) -> "Value":
        return self + -other

    def __mul__(self, other: Int) -> "Value":
        return self if other == 1 else Value(f"({self} * {other})", self.multiple * multiple_of(other))

    def __floordiv__(self, other: Int) -> "Value":
        return self if other == 1 else Value(f"({self} // {other})")

    def ceil_div(self, size: int) -> "Value":
        return (self + (size - 1)) // size

    __radd__, __rmul__ = __add__, __mul__


class Address(Value):
    """`base` differs on every call, and `offset` only between layouts."""

    def __init__(self, base: str, multiple: int = 1, offset: Int = 0) -> None:
        super().__init__(f"({base} + {offset})", multiple)
        self.base, self.offset = base, offset

    def __add__(self, other: Int) -> "Address":
        return Address(self.base, math.gcd(self.multiple, multiple_of(other)), self.offset + other)


def multiple_of(value: Int) -> int:
    return value.multiple if isinstance(value, Value) else value


def given(name: str, multiple: int = 1) -> Value:
    """A value that a plan works out, and passes by this name to `Launch.bind` or `Scratch.steps`."""
    return Value(f"${name}", multiple)


# A call may take its rows in several passes. Each has rows [OFFSET, OFFSET + COUNT), and at most STEP of them.
OFFSET, COUNT, STEP = given("offset"), given("count"), given("step")


@dataclasses.dataclass(frozen=True)
class Operand:
    """A tensor in device memory. Its sizes and strides are `Int`s, and `path` names it if it is an argument."""

    dtype: torch.dtype
    address: Address
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    path: str = ""
    is_contiguous: bool = False

    @classmethod
    def contiguous(cls, dtype: torch.dtype, address: Address, shape: Sequence[Int]) -> "Operand":
        strides: list[Int] = [1]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return cls(dtype, address, tuple(shape), tuple(strides), is_contiguous=True)

    @property
    def byte_strides(self) -> tuple[Int, ...]:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    @property
    def dense(self) -> bool:
        """Whether the last axis is."""
        return bool(self.strides[-1] == 1)

    def in_vectors(self, axes: int = -1) -> bool:
        """Whether it is `dense`, and each row along the leading `axes` starts on a multiple of 16 bytes."""
        steps = [step for size, step in zip(self.shape[:axes], self.byte_strides, strict=False) if size != 1]
        return self.dense and all(multiple_of(part) % VECTOR_BYTES == 0 for part in (self.address, *steps))

    def skip(self, rows: Int) -> "Operand":
        """The same without its first rows. The shape is left as it is."""
        return dataclasses.replace(self, address=self.address + rows * self.byte_strides[0])

    def with_rows(self, rows: Int) -> "Operand":
        return dataclasses.replace(self, shape=(rows, *self.shape[1:]))

    def permute(self, *axes: int | None) -> "Operand":
        """Picks axes in this order. None is a new axis of size 1."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(0 if axis is None else self.strides[axis] for axis in axes)
        return dataclasses.replace(self, shape=shape, strides=strides, is_contiguous=False)

    def as_matrix(self) -> "Operand":
        """A contiguous operand with all but its last axis joined."""
        assert self.is_contiguous
        return Operand.contiguous(self.dtype, self.address, (math.prod(self.shape[:-1]), self.shape[-1]))


def generate(name: str, lines: Sequence[str], **namespace: Any) -> Callable[..., Any]:
    """The function `name`, which `lines` define."""
    exec(compile("\n".join(lines), f"<keysieve's generated {name}>", "exec"), namespace)
    function: Callable[..., Any] = namespace[name]
    return function


def evaluator(value: Int) -> Callable[[Sizes], int]:
    """For a plan that depends on a value."""
    return generate("evaluate", [f"def evaluate(s): return {value}"])


def generate_step(once: Sequence[str], each: Sequence[str], **namespace: Any) -> Callable[..., Staged]:
    """A function that takes the `given` values by name, ignores others, and returns the step.

    Args:
        once: the lines that run for a layout `s`.
        each: the lines that then run for every call `f`.
    """
    names = sorted(set(re.findall(r"\$(\w+)", " ".join([*once, *each]))))
    lines = [f"def bind({', '.join([*names, '**_'])}):", " def stage(s):", *(f"  {line}" for line in once)]
    lines += ["  def run(f):", *(f"   {line}" for line in each), "  return run", " return stage"]
    return generate("bind", [line.replace("$", "") for line in lines], **namespace)


def unstaged(run: Callable[[Frame], None]) -> Staged:
    """A step that is the same for every layout."""
    return lambda _: run
