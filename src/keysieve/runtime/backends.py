"""Back ends, and the one place that chooses among them."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from keysieve.errors import UnsupportedValue
from keysieve.runtime.gpu import ANY_GPU, Gpu, Needs
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Copies, Scratch
from keysieve.runtime.signature import Arguments
from keysieve.runtime.symbols import Frame, Sizes, unstaged


class Call(SimpleNamespace):
    """A checked call as a back end sees it: an attribute for each parameter, with `Operand`s in place of tensors.

    It holds nothing that the call's key does not, so what a back end makes of it is right for every call with that key.
    """

    gpu: Gpu
    device: torch.device
    copies: Copies
    named: Callable[[Sequence[Any]], Arguments]


class Prepared(ABC):
    """A back end, bound to one `Call`."""

    takes_every_size = True

    @abstractmethod
    def plan(self, sizes: Sizes) -> Sequence[Step] | str:
        """The steps of a call with at least one row. Unless it `takes_every_size`, it may say why it declines them."""

    @abstractmethod
    def variants(self) -> Iterable[Launch]:
        """Launches that have, among them, every kernel that `plan` can ask for."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """One implementation of an operation. It runs on a GPU that has what it `needs`, or with None on the CPU.

    `declines` says why it does not serve a call, or gives None if it does.
    """

    name: str
    prepare: Callable[[Call], Prepared]
    declines: Callable[[Call], str | None] = lambda _: None
    needs: Needs | None = ANY_GPU

    def declines_device(self, gpu: Gpu | None) -> str | None:
        if gpu is None:
            return None if self.needs is None else "the tensors are on the CPU"
        return "the tensors are on a GPU" if self.needs is None else gpu.lacks(self.needs)


class Choice(NamedTuple):
    """The back end that serves one layout, and why each faster one does not."""

    backend: str
    declined: dict[str, str]
    call: Call
    prepared: Prepared
    steps: Sequence[Step]


class Chooser:
    """Takes the first of `backends` that accepts the device, the signature and the sizes.

    Each back end gets a `Call` of its own, so that none sees the copies that another asked for.
    """

    def __init__(self, operation: str, backends: Sequence[Backend], new_call: Callable[[], Call], idle: bool) -> None:
        """An `idle` call has nothing to write."""
        self._operation = operation
        self._offers: list[tuple[str, Call, Prepared | str]] = []
        for backend in backends:
            call = new_call()
            reason = backend.declines_device(call.gpu) or backend.declines(call)
            offer = reason or (FixedLaunches() if idle else backend.prepare(call))
            self._offers.append((backend.name, call, offer))
            if not isinstance(offer, str) and offer.takes_every_size:
                break

    def choose(self, sizes: Sizes) -> Choice:
        declined: dict[str, str] = {}
        for name, call, offer in self._offers:
            if isinstance(offer, str):
                declined[name] = offer
            elif isinstance(steps := offer.plan(sizes) if sizes.rows else (), str):
                declined[name] = steps
            else:
                return Choice(name, declined, call, offer, call.copies.around(steps))
        reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
        raise UnsupportedValue(f"no back end of {self._operation} serves this call ({reasons})")

    def variants(self) -> list[Launch]:
        return [launch for _, _, offer in self._offers if not isinstance(offer, str) for launch in offer.variants()]


class FixedLaunches(Prepared):
    """Launches that are the same at any size."""

    def __init__(self, *launches: Launch, scratch: Scratch | None = None) -> None:
        self._launches, self._scratch = launches, scratch

    def plan(self, sizes: Sizes) -> Sequence[Step]:
        allocation = [] if self._scratch is None else self._scratch.steps()
        return allocation + [(launch.bind(), launch, None) for launch in self._launches]

    def variants(self) -> Iterable[Launch]:
        return self._launches


class HostFunction(Prepared):
    """A function that takes the operation's arguments and writes its outputs.

    Args:
        launches: whether it calls `launcher`s between its steps in PyTorch. `explain` then finds their kernels by
            running it on meta tensors.
        declines: takes the `Call` and its `Sizes`.
    """

    def __init__(
        self,
        function: Callable[[Arguments], None],
        call: Call,
        launches: bool = False,
        declines: Callable[[Call, Sizes], str | None] | None = None,
    ) -> None:
        self.function, self.launches, self._call, self._declines = function, launches, call, declines
        self.takes_every_size = declines is None

    @torch.no_grad()
    def _run(self, frame: Frame) -> None:
        self.function(self._call.named(frame.arguments))

    def plan(self, sizes: Sizes) -> Sequence[Step] | str:
        return (self._declines and self._declines(self._call, sizes)) or [(unstaged(self._run), None, None)]

    def variants(self) -> Iterable[Launch]:
        return ()


def reference(function: Callable[[Arguments], None]) -> Backend:
    """The CPU path."""
    return Backend("reference", functools.partial(HostFunction, function), needs=None)


def in_torch(function: Callable[[Arguments], None]) -> list[Backend]:
    """Plain PyTorch, on a GPU and on the CPU."""
    return [Backend("torch", functools.partial(HostFunction, function)), reference(function)]
