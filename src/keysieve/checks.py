"""Host-side argument checks. Each error names the argument, what it got and what it takes."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

MAX_K = 4096
MAX_KEYS = 1 << 22
MAX_SLOTS = 1 << 31
MAX_HEAD_DIM = 256
MAX_BLOCK_SIZE = 1 << 16

FP8 = torch.float8_e4m3fn
INTEGERS = (torch.int32, torch.int64)
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES)


def _either(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def tensor(
    name: str,
    value: object,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """In `shape`, a number is a required size and a word names an axis of any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it takes a tensor")
    fits = value.dim() == len(shape)
    for got, wanted in zip(value.shape, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or got == wanted)
    if not fits:
        raise ValueError(f"{name} has shape {list(value.shape)}; it takes [{', '.join(map(str, shape))}]")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {_either([value.dtype])}; it takes {_either(dtypes)}")
    if device is None:
        if value.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on {value.device}; it takes a CPU or CUDA tensor")
    elif value.device != device:
        raise ValueError(f"{name} is on {value.device}; it must be on {device}, with the other arguments")


def optional_tensor(
    name: str, value: object, shape: Sequence[int | str], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    if value is not None:
        tensor(name, value, shape, dtypes, device)


def integer(name: str, value: object, least: int, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} is a {type(value).__name__}; it takes an int")
    if value < least or (most is not None and value > most):
        takes = f"at least {least}" if most is None else f"{least} to {most}"
        raise ValueError(f"{name} is {value}; it takes {takes}")


def optional_integer(name: str, value: object, least: int) -> None:
    if value is not None:
        integer(name, value, least)


def sizes(**values: int) -> None:
    for name, value in values.items():
        integer(name, value, 1)


def number(name: str, value: object, above: float = -math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} is a {type(value).__name__}; it takes a float")
    if not above < value < math.inf:
        bound = "" if above == -math.inf else f" above {above:g}"
        raise ValueError(f"{name} is {value}; it takes a finite number{bound}")


def instance(name: str, value: object, *kinds: type) -> None:
    if not isinstance(value, kinds):
        takes = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name} is a {type(value).__name__}; it takes a keysieve {takes}")


def writable(name: str, value: Tensor) -> None:
    """Refuses a broadcast view, whose entries would overwrite each other."""
    strides = value.stride()
    if 0 in strides and value.numel() and any(value.shape[axis] > 1 for axis, step in enumerate(strides) if not step):
        raise ValueError(f"{name} is a broadcast view; it takes a buffer with its own memory for each entry")


def _footprint(value: Tensor) -> tuple[int, int, int]:
    """In bytes: the whole extent, the outermost stride, and the extent of one step of that stride."""
    axes = sorted((stride, size) for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1)
    reaches = [stride * (size - 1) for stride, size in axes]
    unit = value.element_size()
    return (1 + sum(reaches)) * unit, (axes[-1][0] if axes else 0) * unit, (1 + sum(reaches[:-1])) * unit


def _overlap(a: Tensor, b: Tensor) -> bool:
    if not a.numel() or not b.numel():
        return False
    (a_extent, a_step, a_line), (b_extent, b_step, b_line) = _footprint(a), _footprint(b)
    gap = b.data_ptr() - a.data_ptr()
    if gap >= a_extent or -gap >= b_extent:
        return False
    side_by_side = a_step == b_step > 0 and a_line <= gap % a_step <= a_step - b_line
    return not side_by_side


def separate(outputs: Mapping[str, Tensor | None], inputs: Mapping[str, Tensor | None]) -> None:
    """Refuses outputs that share memory with an input or with each other. Column slices of one buffer may."""
    others = [(name, value, value.untyped_storage().data_ptr()) for name, value in inputs.items() if value is not None]
    for name, value in outputs.items():
        if value is None:
            continue
        writable(name, value)
        storage = value.untyped_storage().data_ptr()
        for other_name, other, other_storage in others:
            if storage == other_storage and _overlap(value, other):
                raise ValueError(f"{name} shares memory with {other_name}; it takes a buffer of its own")
        others.append((name, value, storage))
