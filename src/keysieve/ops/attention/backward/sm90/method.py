"""Giving a call's sources and lists to Hopper's kernels for bf16 latents."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from keysieve.caches.latent import LatentCache
from keysieve.formats.slots import in_cache
from keysieve.ops.attention.backward import passes
from keysieve.ops.attention.backward.passes import Pass, Target, Work
from keysieve.ops.attention.backward.sm90.launch import LATENT_GRADIENTS
from keysieve.ops.attention.checks import Cache
from keysieve.ops.gradients.attended import Attended, Run
from keysieve.ops.gradients.differentiable import Gradients
from keysieve.ops.gradients.tiles import Tile
from keysieve.runtime import device as devices

_WEIGHTS = 1 << 28  # of a pass. With their gradients they take 1 GiB, and each pass must collect all its keys' sums.


def serves(q: Tensor, caches: dict[str, Cache], asked: Sequence[str]) -> bool:
    """Keys whose gradient is not asked for may be a server's whole cache, which has no room for sums beside it."""
    gpu = devices.gpu_of(q.device)
    return (
        gpu is not None
        and gpu.tuned
        and all(isinstance(one, LatentCache) and one.format == "bf16" for one in caches.values())
        and all(f"{name}.buffer" in asked for name in caches)
    )


class OnHopper:
    """A `Method`. The kernels know one source. So two are laid end to end, and so are a row's lists."""

    def __init__(self, q: Tensor, caches: dict[str, Cache], attended: Attended, scale: float) -> None:
        self._buffers, self._scale = [one.buffers[0] for one in caches.values()], scale
        keys = [buffer.flatten(0, 1) for buffer in self._buffers]
        self._keys, self._firsts = keys[0] if len(keys) == 1 else torch.cat(keys), (0, len(keys[0]))
        self._target = Target.of(q.new_zeros(self._keys[:, None].shape, dtype=torch.float32))
        self._runs = attended.runs(passes.room_for(1, q.shape[1], _WEIGHTS // len(keys)))
        sums = self._target.sums.split([len(one) for one in keys])
        self.found: Gradients = {f"{name}.buffer": one for name, one in zip(caches, sums, strict=True)}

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
        inputs = rows.q, out, d_out, lse, d_lse, self._keys, slots, self._scale
        LATENT_GRADIENTS.run(*inputs, rows.d_q, rows.deltas, self._target, dispatched=True)
