"""Triton kernels, compiled for an explicit specialisation and launched as CUDA kernels are.

Triton's own launcher would inspect every argument on every call, and compile anew whenever a size becomes 1 or a
multiple of 16. Here only what a call's key fixes is specialised.
"""

import dataclasses
import inspect
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from keysieve.runtime.compiler import Binary, assemble, cached
from keysieve.runtime.launch import ZERO, Launch, Slot, Target
from keysieve.runtime.symbols import COUNT, OFFSET, VECTOR_BYTES, Int, Operand, Value, multiple_of

WARP = 32
CONSTANT = "constexpr"
SCRATCH_POINTERS = 2  # Triton appends them to every kernel's parameters; ours never use them
_ELEMENTS = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "u8",  # sm_80 has no FP8 type
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}

Path = tuple[int, ...]  # of an argument, and then within its tuples


@dataclasses.dataclass(frozen=True)
class TritonKernel:
    """One variant of a Triton function. `types` mirrors its arguments."""

    function: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    multiples: tuple[tuple[Path, int], ...]
    options: tuple[tuple[str, Any], ...]
    pdl: bool

    language: ClassVar[str] = "Triton"
    cluster: ClassVar[int] = 1

    @property
    def name(self) -> str:
        return str(self.function.fn.__name__)

    def compile(self, arch: str) -> Any:
        signature = dict(zip(self.function.arg_names, self.types, strict=True))
        attributes = {path: [["tt.divisibility", multiple]] for path, multiple in self.multiples}
        source = ASTSource(self.function, signature, dict(self.constants), attributes)
        target = GPUTarget("cuda", int(arch.partition(":")[0].removeprefix("sm_").rstrip("a")), WARP)
        options = {"enable_fp_fusion": True, "launch_pdl": self.pdl} | dict(self.options)  # 3.10 would not fuse
        return triton.compile(source, target=target, options=options)

    def build(self, arch: str) -> Binary:
        compiled = self.compile(arch)
        cubin, ptx = compiled.asm["cubin"], compiled.asm["ptx"]
        if ":" in arch:
            cubin = cached(self.name, (arch, ptx), lambda: assemble(ptx.encode(), arch))
        return Binary(cubin, compiled.name, WARP * compiled.metadata.num_warps, compiled.metadata.shared)


class Wide:
    """Marks a `Value` that needs 64 bits, as strides do. Other values are int32."""

    def __init__(self, value: Value) -> None:
        self.value = value


def wide(value: Int) -> Wide | int:
    return Wide(value) if isinstance(value, Value) else value


def strides(operand: Operand) -> tuple[Wide | int, ...]:
    return tuple(map(wide, operand.strides))


def strided(operand: Operand, axes: int = 3) -> tuple[Any, ...]:
    """A pointer and its leading strides."""
    return operand, *strides(operand)[:axes]


def with_stride(operand: Operand | None) -> tuple[Operand | None, Wide | int]:
    """An optional vector, as a pointer and a stride."""
    return operand, 1 if operand is None else wide(operand.strides[0])


class _Binder:
    """Sorts arguments into constants, and slots that the launch fills."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.constants: list[tuple[Path, Any]] = []
        self.multiples: list[tuple[Path, int]] = []

    def constant(self, path: Path, value: Any) -> str:
        self.constants.append((path, value))
        return CONSTANT

    def argument(self, path: Path, value: Any) -> Any:
        """Returns its type."""
        if isinstance(value, tuple):
            return tuple(self.argument((*path, index), one) for index, one in enumerate(value))
        if isinstance(value, float):
            self.slots.append(("f4x", torch.tensor(value, dtype=torch.float32, device="cpu").item()))
            return "fp32"
        if value is None or value == 1:
            return self.constant(path, value)
        number: Int
        if isinstance(value, Operand):
            kind, number = f"*{_ELEMENTS[value.dtype]}", value.address
        elif isinstance(value, Wide):
            kind, number = "i64", value.value
        else:
            kind, number = "i32" if isinstance(value, Value) or value < 1 << 31 else "i64", value
        self.slots.append(("q", number))
        multiple = math.gcd(multiple_of(number), VECTOR_BYTES)
        # Constants and addresses count only if they allow whole vectors, which keeps the variants few.
        if multiple == VECTOR_BYTES or (multiple > 1 and isinstance(value, Wide)):
            self.multiples.append((path, multiple))
        return kind


def triton_launch(
    target: Target,
    stage: str,
    function: Any,
    grid: Sequence[Int],
    arguments: dict[str, Any],
    *,
    notes: dict[str, str] | None = None,
    **options: Any,
) -> Launch:
    """`arguments` holds constants, `Operand`s as pointers, `Value`s and tuples of those. `options` are Triton's.

    Some parameters need no argument: `PDL`, which follows the GPU; the pass' `offset` and `count`; and `x_strides`.
    """
    binder, parameters = _Binder(), inspect.signature(function.fn).parameters
    assert arguments.keys() <= parameters.keys(), arguments.keys() - parameters.keys()
    pdl = "PDL" in parameters and target.gpu.uses("PDL")
    implied = {
        f"{name}_strides": one and strides(one) for name, one in arguments.items() if isinstance(one, Operand | None)
    }
    arguments = {"PDL": pdl, "offset": OFFSET, "count": COUNT} | implied | arguments
    types = tuple(
        (binder.constant if parameter.annotation is tl.constexpr else binder.argument)((index,), arguments[name])
        for index, (name, parameter) in enumerate(parameters.items())
    )
    kernel = TritonKernel(
        function, types, tuple(binder.constants), tuple(binder.multiples), tuple(options.items()), pdl
    )
    return Launch(target, stage, kernel, [*binder.slots, *[ZERO] * SCRATCH_POINTERS], grid, notes=notes)
