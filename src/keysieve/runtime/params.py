"""A CUDA kernel's parameters, declared once by name. The C struct's fields and the packed bytes both come from that.

Every field is made of 8-byte words, so there are no padding rules. params.cuh defines the C types.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from keysieve.runtime.driver import TENSOR_MAP_BYTES
from keysieve.runtime.launch import ZERO, Slot
from keysieve.runtime.symbols import Address, Int, Operand

_TYPE_CODES = {torch.int32: 0, torch.int64: 1, torch.float32: 2, torch.bfloat16: 3, torch.float16: 4}  # Strided's enum
_STRIDED_AXES = 3


@dataclasses.dataclass(frozen=True)
class Field:
    """A C type of `words` words, and how to pack a value as one. None packs as zeros."""

    c_type: str
    words: int
    pack: Callable[[Any], Sequence[Slot]]
    alignment: int = 1  # in words
    count: int | None = None  # of an array, which packs a sequence

    def slots(self, value: Any) -> Sequence[Slot]:
        values = [value] if self.count is None else [*value, *[None] * (self.count - len(value))]
        return [slot for one in values for slot in ([ZERO] * self.words if one is None else self.pack(one))]


def words(*values: Int) -> list[Slot]:
    return [("q", int(value) if isinstance(value, bool) else value) for value in values]


def _strided(operand: Operand) -> list[Slot]:
    strides = (*operand.byte_strides, 0, 0)[:_STRIDED_AXES]
    return words(operand.address, *strides, _TYPE_CODES.get(operand.dtype, -1))


def _matrix(operand: Operand) -> list[Slot]:
    assert operand.dense
    return words(operand.address, operand.strides[0])


WORD = Field("Word", 1, words)
DOUBLE = Field("double", 1, lambda value: [("d", value)])
STRIDED = Field("Strided", _STRIDED_AXES + 2, _strided)
TENSOR_MAP = Field("ptx::TensorMap", TENSOR_MAP_BYTES // 8, lambda value: [(f"{TENSOR_MAP_BYTES}s", value)], 8)


def tensor_map(
    device: torch.device,
    address: Address,
    pages: Int,
    page_stride: Int,
    page_size: Int,
    token_bytes: int,
    box_tokens: int,
) -> Address:
    """A `TENSOR_MAP`'s value, which each call gets from `driver.tensor_map`."""
    described = device.index, address, pages, page_stride, page_size, token_bytes, box_tokens
    return Address(f"driver.tensor_map({', '.join(map(str, described))})")


def pointer(element: str) -> Field:
    return Field(f"{element}*", 1, lambda operand: words(operand.address))


def matrix(element: str) -> Field:
    return Field(f"Matrix<{element}>", 2, _matrix)


def integers(axes: int | str) -> Field:
    return dataclasses.replace(STRIDED, c_type=f"Integers<Integer, {axes}>")


def integer_type(*operands: Operand | None) -> str:
    """The C type in which `Integers` may read all of these."""
    return "int" if all(one is None or (one.dtype == torch.int32 and one.dense) for one in operands) else "i64"


class Struct:
    """The kernel's source declares it with `KS_HOST_STRUCT`, or puts `KS_<NAME>_FIELDS` in a struct of its own."""

    def __init__(self, name: str, /, **fields: Field) -> None:
        self._fields = fields
        self._alignment = max(field.alignment for field in fields.values())
        used, declarations = 0, []
        for member, field in fields.items():
            assert used % field.alignment == 0, f"{member} would need padding before it"
            used += field.words * (field.count or 1)
            declarations.append(f"{field.c_type} {member}{f'[{field.count}]' if field.count else ''};")
        self._padding = -used % self._alignment
        self._words = used + self._padding
        self.defines: dict[str, int | str] = {
            f"{name}_FIELDS": " ".join(declarations),
            f"{name}_BYTES": 8 * self._words,
        }

    def slots(self, values: dict[str, Any]) -> list[Slot]:
        """Fields that `values` leaves out are zero."""
        assert values.keys() <= self._fields.keys(), values.keys() - self._fields.keys()
        slots = [slot for member, field in self._fields.items() for slot in field.slots(values.get(member))]
        return slots + [ZERO] * self._padding

    def as_field(self, c_type: str, count: int | None = None) -> Field:
        return Field(c_type, self._words, self.slots, self._alignment, count)
