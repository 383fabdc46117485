"""One kernel bound to its arguments, as a generated function that packs them and calls the driver."""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from keysieve.errors import CompileError, Unsupported
from keysieve.runtime import driver
from keysieve.runtime.compiler import Kernel
from keysieve.runtime.gpu import Gpu
from keysieve.runtime.symbols import Address, Int, Staged, generate_step

Slot = tuple[str, Any]  # a `struct` format of whole 8-byte words, and a constant or a `Value`
ZERO: Slot = ("q", 0)


class Described(Protocol):
    def describe(self) -> str: ...


class Target(Protocol):
    """Where a launch runs. A `Call` is one."""

    @property
    def gpu(self) -> Gpu: ...
    @property
    def device(self) -> torch.device: ...


# What runs; and for `explain`, the launch and the plan that it comes from. Plain tuples are the cheapest.
Step = tuple[Staged, "Launch | None", Described | None]


class Launch:
    """Nothing is compiled until one of its steps is staged, or it is `loaded`.

    Args:
        stage: what the kernel does, in a word, for `explain`.
        slots: the kernel's parameters.
        grid: in blocks, along one or two axes.
        shared_bytes: by default, the most that the kernel takes.
        notes: what `explain` should say of other stages.
    """

    def __init__(
        self,
        target: Target,
        stage: str,
        kernel: Kernel,
        slots: Sequence[Slot],
        grid: Sequence[Int],
        shared_bytes: int | None = None,
        notes: Mapping[str, str] | None = None,
    ) -> None:
        self.target, self.stage, self.kernel, self.notes = target, stage, kernel, notes or {}
        self._slots, self._grid, self._shared_bytes = slots, (*grid, 1, 1)[:3], shared_bytes

    @functools.cached_property
    def loaded(self) -> driver.Loaded:
        try:
            return driver.load(self.kernel, self.target.gpu.target, self.target.device)
        except Unsupported:
            raise
        except Exception as cause:  # from NVRTC, Triton, ptxas or the driver
            raise CompileError(f"the kernel to {self.stage} could not be compiled and loaded: {cause}") from cause

    @functools.cached_property
    def bind(self) -> Callable[..., Staged]:
        """Takes the `given` values by name. A layout packs all but the addresses, which each call writes over that."""
        shared = "shared" if self._shared_bytes is None else self._shared_bytes
        values = [*self._grid, "threads", 1, 1, shared, "attributes", "attribute_count"]
        once, addresses = [], [f"words[{driver.STREAM_WORD}] = f.stream"]
        layout = driver.CONFIG_WITHOUT_STREAM
        for form, value in self._slots:
            start, size = struct.calcsize(layout), struct.calcsize(f"={form}")
            if isinstance(value, Address):
                place = f"words[{start // 8}]" if size == 8 else f"memory[{start}:{start + size}]"
                once.append(f"offset{start} = {value.offset}")
                addresses.append(f"{place} = {value.base}{'' if value.offset == 0 else f' + offset{start}'}")
            if isinstance(value, Address) or (form, value) == ZERO:
                layout += f"{size}x"
            else:
                layout += form
                values.append(value)
        once += [
            "submit, function, threads, shared, attributes, attribute_count = launch.loaded",
            f"packed = pack({', '.join(map(str, values))})",
        ]
        each = [
            "memory, words, config, slots = staging.buffers",
            f"memory[:{struct.calcsize(layout)}] = packed",
            *addresses,
            "if status := submit(config, function, slots, None):",
            " driver.submit_again(launch.loaded, launch.target.device, status)",
        ]
        names = {"launch": self, "driver": driver, "staging": driver.staging, "inf": float("inf")}
        return generate_step(once, each, pack=struct.Struct(layout).pack, **names)
