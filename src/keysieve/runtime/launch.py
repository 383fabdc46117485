"""One kernel bound to its arguments, as a generated function that packs them and calls the driver."""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from keysieve.runtime import driver
from keysieve.runtime.compiler import Kernel
from keysieve.runtime.device import Gpu
from keysieve.runtime.symbols import Frame, Int, generate_step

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


# What runs on the frame; and for `explain`, the launch and the plan that it comes from. Plain tuples are the cheapest.
Step = tuple[Callable[[Frame], None], "Launch | None", Described | None]


class Launch:
    """Nothing is compiled until its first step runs, or it is `loaded`.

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
        return driver.load(self.kernel, self.target.gpu.arch, self.target.device)

    @functools.cached_property
    def bind(self) -> Callable[..., Callable[[Frame], None]]:
        """Takes the `given` values by name, and returns the function that launches."""
        layout = "".join("8x" if slot == ZERO else slot[0] for slot in self._slots)
        shared = "shared" if self._shared_bytes is None else self._shared_bytes
        config = (*self._grid, "threads", 1, 1, shared, "f.stream", "attributes", "attribute_count")
        values = (*config, *(slot[1] for slot in self._slots if slot != ZERO))
        body = [
            "submit, function, threads, shared, attributes, attribute_count = launch.loaded",
            "memory, config, slots = staging.buffers",
            f"pack(memory, 0, {', '.join(map(str, values))})",
            "if status := submit(config, function, slots, None):",
            " driver.submit_again(launch.loaded, launch.target.device, status)",
        ]
        pack = struct.Struct(driver.CONFIG_FORMAT + layout).pack_into
        return generate_step(body, launch=self, driver=driver, staging=driver.staging, pack=pack, inf=float("inf"))
