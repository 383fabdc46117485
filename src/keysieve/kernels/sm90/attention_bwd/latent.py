"""Giving a call's sources and lists to Hopper's kernels for bf16 latents."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from keysieve.formats.slots import in_cache
from keysieve.kernels.common.attended import Run
from keysieve.kernels.common.attention_bwd import LONGEST_WINDOW, Backward, Pass, Work
from keysieve.kernels.common.sources import Reach
from keysieve.kernels.common.tiles import Tile
from keysieve.kernels.portable.attention_bwd import fixed_point as passes
from keysieve.kernels.portable.attention_bwd import sparse
from keysieve.kernels.portable.attention_bwd.fixed_point import Target
from keysieve.kernels.sm90.attention_bwd.launch import launch_pass
from keysieve.runtime.backends import Backend, Call, HostFunction
from keysieve.runtime.gpu import HOPPER_SHARED_BYTES, Needs
from keysieve.runtime.signature import Arguments
from keysieve.runtime.symbols import Sizes

_WEIGHTS = 1 << 28  # of a pass. With their gradients they take 1 GiB, and each pass must collect all its keys' sums.


def _declines(call: Call) -> str | None:
    """Frozen keys may be a server's whole cache, which has no room for sums beside it."""
    for name in ("cache", "extra_cache"):
        if (cache := getattr(call, name, None)) and cache.format != "bf16":
            return f"it reads bf16 latents, and {name} has the format {cache.format}"
        if cache and getattr(call.grads, f"{name}_buffer") is None:
            return f"it always sums dK and dV, and {name} is frozen"
    return sparse.declines(call)


def _declines_long_ranges(call: Call, sizes: Sizes) -> str | None:
    if not hasattr(call, "batch") or call.blocks is not None or not sizes.requests:
        return None
    is_long = Reach.of(call).most_keys(sizes.columns * call.cache.buffer.shape[1], False) > LONGEST_WINDOW
    return f"it takes ranges of at most {LONGEST_WINDOW:,} keys" if is_long else None


class _OnHopper(Backward):
    """The kernels know one cache. So two are laid end to end, and so are a row's lists."""

    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        q, caches, self._buffers = args.q, self.caches, [one.buffer for one in self.caches.values()]
        keys = [buffer.flatten(0, 1) for buffer in self._buffers]
        self._keys, self._firsts = keys[0] if len(keys) == 1 else torch.cat(keys), (0, len(keys[0]))
        self._target = Target.of(q.new_zeros(self._keys[:, None].shape, dtype=torch.float32))
        self._runs = self.as_lists().runs(passes.room_for(1, q.shape[1], _WEIGHTS // len(keys)))
        sums = self._target.sums.split([len(one) for one in keys])
        self.found = {f"{name}_buffer": one for name, one in zip(caches, sums, strict=True)}

    def _joined(self, rows: int, tiles: Sequence[Tile]) -> Tensor:
        if len(tiles) == len(self._buffers) == 1 and tiles[0].slots.dtype == torch.int32:
            return tiles[0].slots
        lists = [
            (slots.int() + self._firsts[source]).where(in_cache(self._buffers[source], slots), -1)
            for slots, _, _, source in tiles
        ]
        return torch.cat(lists, 1) if lists else self._keys.new_full((rows, 1), -1, dtype=torch.int32)

    def work(self) -> Iterator[Work]:
        return ((run.rows, functools.partial(self._run, run)) for run in self._runs)

    def _run(self, run: Run, rows: Pass) -> None:
        (out, lse), (d_out, d_lse), slots = rows.state, rows.d_state, self._joined(len(rows.q), list(run.tiles()))
        inputs = rows.q, out, d_out, lse, d_lse, self._keys, slots, self.args.scale
        launch_pass(*inputs, rows.d_q, rows.deltas, self._target)


BACKEND = Backend(
    "sm90",
    functools.partial(HostFunction, _OnHopper.run, launches=True, declines=_declines_long_ranges),
    _declines,
    Needs(("WGMMA", "TMA"), HOPPER_SHARED_BYTES),
)
