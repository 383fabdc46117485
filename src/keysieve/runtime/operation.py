"""Running an operation: resolve a signature once, plan each layout once, and then fill in pointers and launch."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch.compiler import is_dynamo_compiling

from keysieve.errors import UnsupportedType
from keysieve.runtime import device as devices
from keysieve.runtime import overlap, overwrites
from keysieve.runtime.backends import Backend, Call, Chooser, Prepared
from keysieve.runtime.gpu import PORTABLE_VARIABLE, Gpu, pretended
from keysieve.runtime.memory import Copies
from keysieve.runtime.signature import Arguments, Array, Group, Leaf, Option, Pages, Signature
from keysieve.runtime.symbols import Frame, Operand, Sizes, Staged

# For each operation. A full cache starts again, as an entry is cheap to rebuild: its kernels stay loaded.
MAX_SIGNATURES, MAX_PLANS = 1024, 4096

_LIBRARY = torch.library.Library("keysieve", "DEF")
OPERATIONS: dict[str, "Operation"] = {}
CACHES: list[dict[Any, Any]] = []  # all that `forget` empties
# `os.environ.get` takes half a microsecond to miss.
_setting: Callable[[bytes], bytes | None] = os.environ._data.get  # type: ignore[attr-defined]
_PORTABLE = PORTABLE_VARIABLE.encode()


def define(
    name: str,
    schema: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Registers a torch operator. `torch.library.custom_op` would add 30 microseconds to a call."""
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"keysieve::{name}", fake, lib=_LIBRARY)
    if backward is None:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        torch.library.register_autograd(f"keysieve::{name}", backward, setup_context=save, lib=_LIBRARY)
    return getattr(torch.ops.keysieve, name).default


def define_traced(name: str, schema: str, function: Callable[..., Any]) -> Any:
    """An operator that torch.compile runs as it traces, on its own tensors, and replaces by the calls that it makes."""
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.keysieve, name).default


def settings() -> tuple[bytes | None, int, Gpu | None]:
    """All that a plan depends on beside the call's arguments."""
    return _setting(_PORTABLE), devices.free_sms, pretended.get(threading.get_ident()) if pretended else None


@dataclasses.dataclass(frozen=True, eq=False)
class Resolved:
    """All that is known of the calls with one key. `index` is the CUDA device's, or None."""

    operation: "Operation"
    call: Call
    chooser: Chooser
    index: int | None
    written: list[str]
    pick_written: Callable[[Sequence[Any]], list[Tensor]]
    pairs: overlap.Pairs
    screen: Staged


class Planned:
    """All that is known of the calls with one layout. `runs` waits for a launch, as making it compiles the kernels."""

    def __init__(self, resolved: Resolved, sizes: Sizes) -> None:
        self.resolved, self.sizes, self.choice = resolved, sizes, resolved.chooser.choose(sizes)
        self.may_overlap = resolved.screen(sizes)
        self.runs: list[Callable[[Frame], None]] | None = None

    def launch(self, frame: Frame) -> None:
        runs, index = self.runs, self.resolved.index
        if runs is None:
            runs = self.runs = [stage(self.sizes) for stage, _, _ in self.choice.steps]
        frame.stream = 0 if index is None else _C._cuda_getCurrentRawStream(index)
        if index is None or index == _C._cuda_getDevice():
            for run in runs:
                run(frame)
        else:
            with torch.cuda.device(index):
                for run in runs:
                    run(frame)


# By thread: `explain` and `warm_up` see each call before it launches, and say whether it should.
Observer = Callable[[Planned, Frame], bool]
observers: dict[int, Observer] = {}


class Operation:
    """A function that fills its outputs.

    Args:
        parameters: in the order of `run`'s arguments. The first is a tensor, and some axis is named `rows`.
        check: raises if the arguments are wrong. It runs once for each key, so it must leave named sizes to
            `check_sizes`, except for axes that repeat a name. Without it the caller answers for them.
        backends: fastest first.
        operator: whether to register a torch operator of the same name, through which calls can be traced.
    """

    explain_backward: "Callable[[Arguments], object] | None" = (
        None  # starts the backward pass of a call on meta tensors
    )

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, Leaf | Group],
        check: Callable[[Arguments], None] | None,
        backends: Sequence[Backend],
        check_sizes: Callable[[Call, Sizes], None] = lambda call, sizes: None,
        operator: bool = True,
    ) -> None:
        self.name, self.signature, self.backends = name, Signature(dict(parameters)), backends
        self._check, self._check_sizes, self._glance = check, check_sizes, self.signature.glance
        self.resolved: dict[Any, Resolved] = {}
        self.plans: dict[Any, Planned] = {}
        OPERATIONS[name] = self
        CACHES.extend((self.resolved, self.plans))
        self.operator: Any = operator and define(
            name, f"({self.signature.schema()}) -> ()", self._dispatched, lambda *_: None
        )

    def check(self, *arguments: Any) -> None:
        if self._check is not None:
            self._check(self.signature.Arguments(*arguments))

    def run(self, *arguments: Any, dispatched: bool = False) -> None:
        """Eager calls on plain tensors skip the dispatcher. Traced calls, fake tensors and other subclasses take it."""
        if (is_dynamo_compiling() or type(arguments[0]) is not Tensor) and not dispatched:
            self.check(*arguments)
            self.operator(*self.signature.flatten(arguments))
            return
        try:
            frame, layout = self._glance(arguments, settings())
            planned = self.plans.get(layout)
        except Exception:
            self.check(*arguments)  # names the cause
            raise
        if planned is None:
            planned = remember(self.plans, MAX_PLANS, layout, self._plan(arguments))
        if planned.may_overlap(frame):
            tensors = dict(zip(self.signature.leaves, self.signature.flatten(arguments), strict=True))
            overlap.check(tensors, planned.resolved.written, planned.resolved.pairs)
        frame.arguments = arguments
        if not observers or observers.get(threading.get_ident(), _launch_it)(planned, frame):
            planned.launch(frame)
            if overwrites.noted:
                overwrites.note(planned.resolved.pick_written(arguments))

    def _dispatched(self, *leaves: Any) -> None:
        self.run(*self.signature.unflatten(leaves), dispatched=True)

    def _tensor_at(self, frame: Frame, path: str) -> Tensor:
        tensor: Tensor = self.signature.flatten(frame.arguments)[list(self.signature.leaves).index(path)]
        return tensor

    def _resolve(self, arguments: Sequence[Any]) -> Resolved:
        self.check(*arguments)
        leaves, symbols, device = self.signature.leaves, self.signature.symbols(arguments), arguments[0].device
        operands = {
            path: symbol
            for (path, leaf), symbol in zip(leaves.items(), symbols, strict=True)
            if isinstance(symbol, Operand) and not (isinstance(leaf, Array) and leaf.may_alias)
        }
        written = [path for path in operands if not isinstance(leaf := leaves[path], Option) and leaf.written]
        pairs = [(output, other) for output in written for other in operands if other not in written]
        # The buffers of one cache may be views of each other.
        results = [path for path in written if not isinstance(leaves[path], Pages)]
        pairs += [(output, other) for index, output in enumerate(results) for other in results[:index]]

        gpu, values = devices.planned_for(device), self.signature.nested(symbols)
        values |= {
            "gpu": gpu and gpu.without(devices.free_sms),
            "device": device,
            "named": self.signature.Arguments._make,
        }
        for path, operand in operands.items():  # a cache checks this itself, unless `explain` pretends
            if gpu is not None and isinstance(leaves[path], Pages) and operand.dtype == torch.float32:
                raise UnsupportedType(f"{path} has dtype float32; a cache takes that only on the CPU")

        def new_call() -> Call:
            return Call(**values, copies=Copies(self._tensor_at, written))

        idle = all(0 in operands[path].shape for path in written)
        chooser, screen = Chooser(self.name, self.backends, new_call, idle), overlap.screen(operands, written, pairs)
        return Resolved(self, new_call(), chooser, device.index, written, self.signature.picker(written), pairs, screen)

    def _plan(self, arguments: Sequence[Any]) -> Planned:
        try:
            sizes, key = self.signature.read(*arguments)
        except Exception:
            self.check(*arguments)
            raise
        key = key, settings()
        resolved = self.resolved.get(key) or remember(self.resolved, MAX_SIGNATURES, key, self._resolve(arguments))
        self._check_sizes(resolved.call, sizes)
        return Planned(resolved, sizes)


def launcher(
    name: str, parameters: Mapping[str, Leaf | Group], prepare: Callable[[Call], Prepared]
) -> Callable[..., None]:
    """For a `HostFunction`: a function that launches these kernels on the tensors that it makes."""
    operation = Operation(name, parameters, None, [Backend(name, prepare)], operator=False)
    return functools.partial(operation.run, dispatched=True)


def _launch_it(planned: Planned, frame: Frame) -> bool:
    return True


def remember(cache: dict[Any, Any], most: int, key: Any, value: Any) -> Any:
    if len(cache) >= most:
        cache.clear()
    cache[key] = value
    return value


def forget() -> None:
    """Drops every resolved signature and plan, for tests and benchmarks that change what those depend on."""
    for cache in CACHES:
        cache.clear()
