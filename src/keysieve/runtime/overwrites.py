"""Telling a backward pass that one of our kernels has overwritten what it needs.

Autograd's versions do that, except under hooks for saved tensors: checkpointing would recompute from the new values.
So each storage that a backward pass needs also has a count of its own.
"""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# Whether kernels report their writes. It costs microseconds, which a process that never trains is spared.
noted = False
_WRITES: weakref.WeakKeyDictionary[torch.UntypedStorage, list[int]] = weakref.WeakKeyDictionary()
_PLAIN = (Tensor, torch.nn.Parameter)


def note(written: Sequence[Tensor]) -> None:
    """A write within a backward pass is checkpointing's repeat of one that has been counted."""
    torch.autograd.graph.increment_version(written)
    if _WRITES and torch._C._current_graph_task_id() < 0:
        for tensor in written:
            if count := _WRITES.get(tensor.untyped_storage()):
                count[0] += 1


class Watch:
    """On tensors, by name. It does not keep them alive."""

    def __init__(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        global noted
        noted = True
        counts = {name: _WRITES.setdefault(one.untyped_storage(), [0]) for name, one in tensors if type(one) in _PLAIN}
        self._counts = [(name, count, count[0]) for name, count in counts.items()]

    def check(self) -> None:
        for name, count, before in self._counts:
            if count[0] != before:
                raise RuntimeError(
                    f"{name} is needed for a gradient, but has been modified by an inplace operation of keysieve's "
                    "since the forward pass"
                )
