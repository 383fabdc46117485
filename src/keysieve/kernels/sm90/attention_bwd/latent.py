"""Giving a call's sources and lists to Hopper's kernels for latents."""

import functools
from collections.abc import Iterator

import torch

from keysieve.kernels.common.attended import Run
from keysieve.kernels.common.attention_bwd import LONGEST_WINDOW, Backward, Pass, Work
from keysieve.kernels.common.sources import Reach, sources_of
from keysieve.kernels.portable.attention_bwd import fixed_point as passes
from keysieve.kernels.portable.attention_bwd.fixed_point import Target
from keysieve.kernels.sm90.attention_bwd.key_table import LEAST_ROOM, KeyTable
from keysieve.kernels.sm90.attention_bwd.launch import launch_pass
from keysieve.runtime.backends import Backend, Call, HostFunction
from keysieve.runtime.gpu import HOPPER_SHARED_BYTES, Needs
from keysieve.runtime.signature import Arguments
from keysieve.runtime.symbols import Sizes

_WEIGHTS = 1 << 28  # of a pass. With their gradients they take 1 GiB, and each pass must collect all its keys' sums.


def _declines(call: Call) -> str | None:
    if call.q.dtype != torch.bfloat16 or not 0 < call.q.shape[1] <= passes.MOST_HEADS:
        return f"it takes 1 to {passes.MOST_HEADS} heads in bf16"
    block_size = getattr(call, "blocks", None) and call.block_size
    if any((source.k + 1) * (block_size or 1) > LEAST_ROOM for source in sources_of(call)):
        return f"it takes lists of under {LEAST_ROOM:,} keys"
    return None


def _declines_long_ranges(call: Call, sizes: Sizes) -> str | None:
    if not hasattr(call, "batch") or call.blocks is not None or not sizes.requests:
        return None
    is_long = Reach.of(call).most_keys(sizes.columns * call.cache.buffer.shape[1], False) > LONGEST_WINDOW
    return f"it takes ranges of at most {LONGEST_WINDOW:,} keys" if is_long else None


class _OnHopper(Backward):
    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        q, names = args.q, [f"{name}_buffer" for name in self.caches]
        trained = [getattr(args.grads, name) is not None for name in names]
        self._table = table = KeyTable(list(self.caches.values()), trained)
        self._target = Target.of(q.new_zeros(table.keys[:, None].shape, dtype=torch.float32)) if any(trained) else None
        self._runs = self.as_lists().runs(passes.room_for(1, q.shape[1], _WEIGHTS // len(names)))
        if self._target is not None:
            self.found = dict(zip(names, self._target.sums.split(table.sizes), strict=True))

    def work(self) -> Iterator[Work]:
        return ((run.rows, functools.partial(self._run, run)) for run in self._runs)

    def _run(self, run: Run, rows: Pass) -> None:
        (out, lse), (d_out, d_lse) = rows.state, rows.d_state
        for some, slots in self._table.lists(len(rows.q), list(run.tiles())):
            inputs = (one[some] for one in (rows.q, out, d_out, lse, d_lse))
            launch_pass(
                *inputs, self._table.keys, slots, self.args.scale, rows.d_q[some], rows.deltas[some], self._target
            )


BACKEND = Backend(
    "sm90",
    functools.partial(HostFunction, _OnHopper.run, launches=True, declines=_declines_long_ranges),
    _declines,
    Needs(("WGMMA", "TMA"), HOPPER_SHARED_BYTES),
)
