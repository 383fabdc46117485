"""Host-side argument checks. Each error names the argument, what it got and what it takes."""

import math
import numbers
import threading
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from keysieve.errors import UnsupportedType, UnsupportedValue
from keysieve.runtime.gpu import pretended

MAX_K = 4096
MAX_KEYS = 1 << 22
MAX_SLOTS = 1 << 31
MAX_HEAD_DIM = 256
MAX_BLOCK_SIZE = 1 << 16

FP8 = torch.float8_e4m3fn
INTEGERS = (torch.int32, torch.int64)
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES)
INT64_MAX = torch.iinfo(torch.int64).max
FP32 = torch.finfo(torch.float32)


def _either(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def is_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it takes a tensor")
    if value.layout != torch.strided or value.is_nested:
        kind = "is nested" if value.is_nested else f"has the layout {value.layout}"
        raise UnsupportedType(f"{name} {kind}; it takes a dense tensor")
    return value


def dtype(name: str, got: torch.dtype, dtypes: Sequence[torch.dtype]) -> None:
    """Another precision is valid but not served. Integers for floats, or floats for integers, are wrong."""
    if got not in dtypes:
        same_kind = any(got.is_floating_point == wanted.is_floating_point for wanted in dtypes)
        error = UnsupportedType if same_kind else TypeError
        raise error(f"{name} has dtype {_either([got])}; it takes {_either(dtypes)}")


def tensor(
    name: str,
    value: object,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """In `shape`, a number is a required size and a word names an axis of any size."""
    value = is_tensor(name, value)
    fits = value.dim() == len(shape)
    for got, wanted in zip(value.shape, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or got == wanted)
    if not fits:
        raise ValueError(f"{name} has shape {list(value.shape)}; it takes [{', '.join(map(str, shape))}]")
    dtype(name, value.dtype, dtypes)
    if device is None or value.device != device:
        on_device(name, value, device)


def on_device(name: str, value: Tensor, device: torch.device | None) -> None:
    """Without a `device`, any that we serve."""
    if device is None:
        if not (value.is_cuda or value.is_cpu or threading.get_ident() in pretended):
            raise UnsupportedValue(f"{name} is on {value.device}; it takes a CPU or CUDA tensor")
    elif value.device != device:
        raise ValueError(f"{name} is on {value.device}; it must be on {device}, with the other arguments")


def optional_tensor(
    name: str, value: object, shape: Sequence[int | str], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    if value is not None:
        tensor(name, value, shape, dtypes, device)


def shape_of(name: str, value: object, axes: Sequence[str]) -> torch.Size:
    """Just enough of `tensor` to allocate a result. The operation checks the rest."""
    value = is_tensor(name, value)
    if value.dim() != len(axes):
        raise ValueError(f"{name} has shape {list(value.shape)}; it takes [{', '.join(axes)}]")
    return value.shape


def integer(name: str, value: object, least: int, most: int | None = None, *, limit: int | None = None) -> None:
    """A value above `most` is wrong. One above `limit` is valid, but not served."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} is a {type(value).__name__}; it takes an int")
    top = most if limit is None else limit
    if value < least or (top is not None and not value <= top):
        takes = f"at least {least}" if top is None else f"{least} to {top}"
        error = ValueError if limit is None or value < least else UnsupportedValue
        raise error(f"{name} is {value}; it takes {takes}")
    if top is None and type(value) is int and value > INT64_MAX:
        raise ValueError(f"{name} is {value}; it takes a number that fits in 64 bits")


def optional_integer(name: str, value: object, least: int) -> None:
    if value is not None:
        integer(name, value, least)


def sizes(**values: int) -> None:
    for name, value in values.items():
        integer(name, value, 1)


def number(name: str, value: object, above: float = -math.inf, most: float = FP32.max) -> None:
    """Kernels take numbers as fp32, so that is where they must be finite."""
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} is a {type(value).__name__}; it takes a float")
    exact = value if isinstance(value, int) else float(value)  # an int may be too large for a float
    if not above < exact or not abs(exact) <= most:
        bound = "" if above == -math.inf else f" above {above:g}"
        raise ValueError(f"{name} is {value}; it takes a finite number{bound}, of a size up to {most:g}")


def positive_fp32(name: str, value: object) -> None:
    """A factor that kernels also divide by: it and its reciprocal are normal fp32 numbers."""
    number(name, value, above=FP32.tiny, most=1 / FP32.tiny)


def flag(name: str, value: object) -> None:
    if not isinstance(value, Hashable) or isinstance(value, Tensor) or value not in (False, True, None):
        raise TypeError(f"{name} is a {type(value).__name__}; it takes True or False")


def new_device(device: object) -> None:
    """Where a caller asks us to allocate."""
    if device is not None and not isinstance(device, (torch.device, str, int)):
        raise TypeError(f"device is a {type(device).__name__}; it takes a torch.device or its name")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, ValueError, AssertionError) as cause:  # the last, from a build without CUDA
        raise ValueError(f"device is {device!r}, which torch cannot use: {cause}") from None


def instance(name: str, value: object, *kinds: type) -> None:
    if not isinstance(value, kinds):
        takes = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name} is a {type(value).__name__}; it takes a keysieve {takes}")


def forced(items: str, first: int, local: int, k: int) -> None:
    """Of the keys or blocks that a selection always takes."""
    integer("first", first, 0)
    integer("local", local, 0)
    if first + local > k:
        raise ValueError(
            f"first + local is {first + local}; the forced {items} count within k, so it takes at most {k}"
        )
