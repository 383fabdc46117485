"""Device memory that lives for one call: scratch, and copies of arguments whose layout a kernel cannot take."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from keysieve.runtime.launch import Step
from keysieve.runtime.symbols import Address, Frame, Int, Operand, Staged, generate_step, unstaged

ALIGNMENT = 256  # of each region, and at least that of torch's allocations
MaybeOperand = TypeVar("MaybeOperand", Operand, Operand | None)


class Scratch:
    """Regions of one allocation. Their shapes may hold `given` values. A call has at most one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sizes: list[Int] = []
        self._bind: Callable[..., Staged] | None = None

    def take(self, dtype: torch.dtype, *shape: Int) -> Operand:
        region = Operand.contiguous(dtype, Address(f"f.scratch{len(self._sizes)}", ALIGNMENT), shape)
        self._sizes.append(shape[0] * region.byte_strides[0])
        self._bind = None
        return region

    def steps(self, **values: int) -> list[Step]:
        """The step that allocates, if need be. The frame keeps the storage, which costs less than a tensor."""
        if not self._sizes:
            return []
        if self._bind is None:
            once = ["end0 = 0"]
            for n, size in enumerate(self._sizes):
                once.append(f"end{n + 1} = (end{n} + {size} + {ALIGNMENT - 1}) & {-ALIGNMENT}")
            each = [f"f.scratch = allocate(end{len(self._sizes)}, device=device)"]
            each.append("start = f.scratch.data_ptr()")
            each += [f"f.scratch{n} = start + end{n}" for n in range(len(self._sizes))]
            self._bind = generate_step(once, each, allocate=torch.UntypedStorage, device=self._device)
        return [(self._bind(**values), None, None)]


class Copies:
    """The arguments that a call copies before its first launch, and outputs among them back after its last."""

    def __init__(self, tensor_at: Callable[[Frame, str], Tensor], written: list[str]) -> None:
        self._tensor_at, self._written = tensor_at, written
        self.dtypes: dict[str, torch.dtype] = {}

    def dense(self, operand: MaybeOperand, dtype: torch.dtype | None = None) -> MaybeOperand:
        """The operand, or a copy if its last axis is not dense or it has another dtype."""
        if operand is None or (operand.dense and dtype in (None, operand.dtype)):
            return operand
        return self._copy(operand, dtype or operand.dtype)

    def in_vectors(self, operand: Operand, dtype: torch.dtype | None = None) -> Operand:
        as_given = operand.in_vectors() and dtype in (None, operand.dtype)
        return operand if as_given else self._copy(operand, dtype or operand.dtype)

    def contiguous(self, operand: Operand) -> Operand:
        return operand if operand.is_contiguous else self._copy(operand, operand.dtype)

    def _copy(self, operand: Operand, dtype: torch.dtype) -> Operand:
        self.dtypes[operand.path] = dtype
        return Operand.contiguous(dtype, Address(f"f.copies[{operand.path!r}].data_ptr()", ALIGNMENT), operand.shape)

    def around(self, steps: Sequence[Step]) -> Sequence[Step]:
        if not (self.dtypes and steps):
            return steps
        return [(unstaged(self._copy_in), None, None), *steps, (unstaged(self._copy_out), None, None)]

    def _copy_in(self, frame: Frame) -> None:
        """Outputs too, so that entries which no kernel writes keep their values."""
        frame.copies = {}
        for path, dtype in self.dtypes.items():
            source = self._tensor_at(frame, path).detach()
            frame.copies[path] = source.new_empty(source.shape, dtype=dtype).copy_(source)

    def _copy_out(self, frame: Frame) -> None:
        for path in self._written:
            if path in frame.copies:
                self._tensor_at(frame, path).detach().copy_(frame.copies[path])
