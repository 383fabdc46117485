"""An operation's parameters, declared once. The declaration gives the key of its cache, and its torch schema.

A key holds all that a kernel may be specialised on. It leaves out addresses, the sizes that have names, and the strides
that follow from those, so a new row count or table width finds the same prepared launch. A layout is cheaper to read,
and holds everything but the addresses.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from keysieve.runtime.symbols import VECTOR_BYTES, Address, Frame, Operand, Sizes, Value, generate

FIXED = "_"
Arguments = Any  # a named tuple of a call's arguments, by its operation's parameters


@dataclasses.dataclass(frozen=True)
class Array:
    """A tensor parameter.

    Args:
        axes: a word for each. `_` is a size that the key holds. Any other word names a size that may vary, and an axis
            that repeats the name, or adds to it as in `requests+1`, must agree.
        written: whether it is an output.
        vectors: whether the key says if it is `Operand.in_vectors`.
        contiguous: whether the key says if it is contiguous.
        may_alias: whether an output may overwrite it.
    """

    axes: str
    optional: bool = False
    written: bool = False
    vectors: bool = False
    contiguous: bool = False
    may_alias: bool = False


@dataclasses.dataclass(frozen=True)
class Pages:
    """A cache's buffer, of any rank. The key holds its alignment, its strides, and all sizes but that of `axis`."""

    axis: str
    written: bool = False


@dataclasses.dataclass(frozen=True)
class Option:
    """An int, float, bool or str. The key holds it, unless it `varies` as a size does."""

    kind: type
    optional: bool = False
    varies: bool = False


Leaf = Array | Pages | Option


@dataclasses.dataclass(frozen=True)
class Group:
    """An object whose attributes are parameters, and which `kind(**members)` builds."""

    kind: type
    members: dict[str, Leaf]
    optional: bool = False


_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool", str: "str"}


def _identifier(path: str) -> str:
    return path.replace(".", "_")


class Signature:
    """Two generated functions take a call's arguments, and may raise anything if one has the wrong form.

    `glance(arguments, setting)` returns the call's frame, and its layout with `setting` in it. `read(*arguments)`
    returns its sizes and key.
    """

    def __init__(self, parameters: dict[str, Leaf | Group]) -> None:
        self.parameters = parameters
        self.Arguments: Any = collections.namedtuple("Arguments", parameters)  # type: ignore[misc]
        self.leaves: dict[str, Leaf] = {}
        self._sizes: list[str] = []
        lines = [f"def read({', '.join(parameters)}):", " s = Sizes()"]
        for name, parameter in parameters.items():
            lines += _indented(self._read(name, parameter))
        lines += [f" return s, ({''.join(f'{name}_key, ' for name in parameters)})"]
        # A class of its own lets Python share one dictionary layout among all of this operation's records.
        self.read: Callable[..., tuple[Sizes, Any]] = generate("read", lines, Sizes=type("Sizes", (Sizes,), {}))
        glances = [_glance(name, parameter) for name, parameter in parameters.items()]
        lines = ["def glance(arguments, setting):", f" {', '.join(parameters)}, = arguments", " f = Frame()"]
        lines += _indented([line for some, _ in glances for line in some])
        lines += [f" return f, (setting, {', '.join(term for _, terms in glances for term in terms)})"]
        self.glance: Callable[..., tuple[Frame, Any]] = generate("glance", lines, Frame=type("Frame", (Frame,), {}))

    def _read(self, path: str, parameter: Leaf | Group) -> list[str]:
        """Lines that note a parameter's sizes, and leave its part of the key in `<name>_key`."""
        name, known = _identifier(path), len(self._sizes)
        if isinstance(parameter, Group):
            lines = [line for one, leaf in parameter.members.items() for line in self._read(f"{path}.{one}", leaf)]
            key = [f"type({path})", *(f"{name}_{member}_key" for member in parameter.members)]
        elif isinstance(parameter, Option):
            self.leaves[path] = parameter
            if parameter.varies:
                self._sizes.append(name)
                return [f"s.{name} = {path}", f"{name}_key = None"]
            return [f"{name}_key = {path}, type({path})"]  # 4.0 and 4 are equal, but only one is valid
        else:
            self.leaves[path] = parameter
            lines, key = self._read_tensor(path, parameter)
        lines.append(f"{name}_key = {', '.join(key)}")
        if isinstance(parameter, Pages) or not parameter.optional:
            return lines
        absent = [f"{name}_key = None", *(f"s.{size} = 0" for size in self._sizes[known:])]
        return [f"if {path} is None:", *_indented(absent), "else:", *_indented(lines)]

    def _read_tensor(self, path: str, parameter: Array | Pages) -> tuple[list[str], list[str]]:
        name, key = _identifier(path), ["t.dtype", "t.device"]
        lines = [f"t = {path}"]
        if isinstance(parameter, Pages):
            first, tie = self._size(parameter.axis, "n")
            lines.append(f"{first}, *rest = t.shape")
            return lines, [*key, *tie, f"not t.data_ptr() % {VECTOR_BYTES}", "t.stride()", "*rest"]
        targets = []
        for index, axis in enumerate(parameter.axes.split()):
            target, terms = self._size(axis, f"n{index}")
            targets.append(target)
            key += terms
        lines += [f"s.{name}_strides = steps = t.stride()", f"{', '.join(targets)}, = t.shape"]
        key.append("steps[-1] == 1")
        if parameter.vectors:
            steps = " | ".join(f"steps[{index}]" for index in range(len(targets) - 1))
            key.append(f"not (t.data_ptr() | ({steps}) * t.itemsize) % {VECTOR_BYTES}")
        return lines, [*key, *["t.is_contiguous()"] * parameter.contiguous]

    def _size(self, axis: str, local: str) -> tuple[str, list[str]]:
        """Where an axis' size goes, and what it adds to the key."""
        if axis == FIXED:
            return local, [local]
        if axis.partition("+")[0] in self._sizes:
            return local, [f"{local} == s.{axis}"]
        self._sizes.append(axis)
        return f"s.{axis}", []

    def flatten(self, arguments: Sequence[Any]) -> list[Any]:
        """A value for each of `leaves`."""
        values = []
        for argument, parameter in zip(arguments, self.parameters.values(), strict=True):
            if isinstance(parameter, Group):
                values += [None if argument is None else getattr(argument, member) for member in parameter.members]
            else:
                values.append(argument)
        return values

    def picker(self, paths: Sequence[str]) -> Callable[[Sequence[Any]], list[Any]]:
        """What takes these leaves from a call's arguments, in which no group of theirs is None."""
        body = f" {', '.join(self.parameters)}, = arguments", f" return [{', '.join(paths)}]"
        return generate("pick", ["def pick(arguments):", *body])

    def unflatten(self, values: Sequence[Any], kind: type | None = None) -> Iterator[Any]:
        """The inverse of `flatten`. With a `kind`, groups are built as that."""
        rest = iter(values)
        for parameter in self.parameters.values():
            if isinstance(parameter, Group):
                members = {member: next(rest) for member in parameter.members}
                absent = parameter.optional and all(value is None for value in members.values())
                yield None if absent else (kind or parameter.kind)(**members)
            else:
                yield next(rest)

    def symbols(self, arguments: Sequence[Any]) -> list[Any]:
        """`flatten` for checked arguments, reduced to what the key says of them."""
        pairs = zip(self.leaves.items(), self.flatten(arguments), strict=True)
        return [_symbol(path, leaf, value) for (path, leaf), value in pairs]

    def nested(self, symbols: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.parameters, self.unflatten(symbols, SimpleNamespace), strict=True))

    def schema(self) -> str:
        """The parameters, as an operator's schema lists them."""
        entries = []
        for index, (path, leaf) in enumerate(self.leaves.items()):
            if isinstance(leaf, Option):
                kind = _SCHEMA_TYPES[leaf.kind]
            else:
                kind = f"Tensor(a{index}!)" if leaf.written else "Tensor"
            holder = self.parameters[path.partition(".")[0]]
            optional = any(getattr(parameter, "optional", False) for parameter in (leaf, holder))
            entries.append(f"{kind}{'?' * optional} {_identifier(path)}")
        return ", ".join(entries)


def _indented(lines: Sequence[str]) -> list[str]:
    return [f" {line}" for line in lines]


def _glance(path: str, parameter: Leaf | Group) -> tuple[list[str], list[str]]:
    """Lines that note a parameter's addresses in the frame, and then its terms of the layout."""
    name = _identifier(path)
    if isinstance(parameter, Option):
        return [], [path, f"type({path})"]
    if isinstance(parameter, Group):
        members = [_glance(f"{path}.{member}", leaf) for member, leaf in parameter.members.items()]
        lines = [line for some, _ in members for line in some]
        terms = [f"type({path})", *(term for _, some in members for term in some)]
        if not parameter.optional:
            return lines, terms
        lines.append(f"{name}_is = {', '.join(terms)}")
    else:
        # Contiguous tensors of one shape differ only in strides that no entry's address depends on.
        terms = ["t.dtype", "t.device", "t.shape", "t.is_contiguous() or t.stride()"]
        terms += [f"at % {VECTOR_BYTES}"] * (isinstance(parameter, Pages) or parameter.vectors)
        lines = [f"t = {path}", f"f.{name}_at = at = t.data_ptr()", f"{name}_is = {', '.join(terms)}"]
    if not isinstance(parameter, Pages) and parameter.optional:
        lines = [f"if {path} is None:", f" {name}_is = None", "else:", *_indented(lines)]
    return lines, [f"{name}_is"]


def _symbol(path: str, leaf: Leaf, value: Any) -> Any:
    name = _identifier(path)
    if isinstance(leaf, Option) and leaf.varies:
        return Value(f"s.{name}")
    if value is None:
        return None
    if isinstance(leaf, Option):
        return leaf.kind(value)
    if isinstance(leaf, Pages):
        address = Address(f"f.{name}_at", 1 if value.data_ptr() % VECTOR_BYTES else VECTOR_BYTES)
        return Operand(value.dtype, address, (Value(f"s.{leaf.axis}"), *value.shape[1:]), value.stride(), path)
    unit = VECTOR_BYTES if leaf.vectors and _lines_are_aligned(value) else value.itemsize
    pairs = zip(leaf.axes.split(), value.shape, strict=True)
    shape = tuple(size if axis == FIXED else Value(f"(s.{axis})") for axis, size in pairs)
    if leaf.contiguous and value.is_contiguous():
        return dataclasses.replace(Operand.contiguous(value.dtype, Address(f"f.{name}_at", unit), shape), path=path)
    leading = [Value(f"s.{name}_strides[{axis}]", unit // value.itemsize) for axis in range(value.dim() - 1)]
    last = 1 if value.stride(-1) == 1 else Value(f"s.{name}_strides[-1]")
    return Operand(value.dtype, Address(f"f.{name}_at", unit), shape, (*leading, last), path)


def _lines_are_aligned(value: Tensor) -> bool:
    steps = (stride * value.itemsize for stride in value.stride()[:-1])
    return not any(part % VECTOR_BYTES for part in (value.data_ptr(), *steps))
