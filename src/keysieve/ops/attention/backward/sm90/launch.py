"""All of a pass' gradients in three launches: weigh, spread and collect."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from keysieve.caches.latent import LatentCache
from keysieve.formats.slots import in_cache
from keysieve.ops.attention.backward import passes
from keysieve.ops.attention.backward.passes import Pass, Target, Work
from keysieve.ops.attention.backward.sm90.plan import Layout, Shape
from keysieve.ops.attention.checks import Cache
from keysieve.ops.attention.sm90.plan import KEYS
from keysieve.ops.gradients.attended import Attended, Run
from keysieve.ops.gradients.differentiable import Gradients
from keysieve.ops.gradients.tiles import Tile
from keysieve.runtime import device as devices
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call, FixedLaunches
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch
from keysieve.runtime.memory import Scratch
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Option

PARAMS = params.Struct(
    "PARAMS",
    **dict.fromkeys(("q", "out", "d_out", "lse", "d_lse", "d_q", "deltas"), params.STRIDED),
    keys=params.matrix("const u16"),
    slots=params.matrix("const int"),
    integers=params.matrix("int"),
    bounds=params.pointer("Bound"),
    weights=params.pointer("Weights"),
    rows=params.WORD,
    k=params.WORD,
    count=params.WORD,  # of the keys
    scale=params.DOUBLE,
)


@functools.cache
def gradient_kernels(shape: Shape) -> tuple[CudaKernel, CudaKernel]:
    """To weigh, and to spread."""

    def kernel(name: str, warpgroups: int, layout: Layout, **own: int) -> CudaKernel:
        defines = PARAMS.defines | own | {"HEADS": shape.heads, "LINES": shape.lines, "KEY_PANELS": shape.panels}
        defines |= {"STAGES": layout.stages, "SHARED_BYTES": layout.shared_bytes}
        program = Program.of(f"ops/attention/backward/sm90/{name}.cu", f"keysieve_{name}", defines)
        return CudaKernel(program, 128 * warpgroups, layout.shared_bytes)

    weigh = kernel("weigh", shape.teams + 1, shape.weighing, TEAMS=shape.teams)
    return weigh, kernel("spread", 3, shape.spreading, SPAN=shape.span)


def _launches(call: Call) -> FixedLaunches:
    (rows, heads, dim), count, k = call.q.shape, call.keys.shape[0], call.slots.shape[1]
    shape, scratch = Shape(heads, passes.padded(heads), dim), Scratch(call.device)
    fields = {name: call.copies.in_vectors(getattr(call, name)) for name in ("q", "out", "d_out", "d_q", "keys")}
    fields |= {name: getattr(call, name) for name in ("lse", "d_lse", "deltas", "scale")}
    fields |= {"slots": call.copies.dense(call.slots), "rows": rows, "k": k, "count": count}
    fields |= {"integers": call.d_keys.integers.permute(0, 2), "bounds": call.d_keys.bounds}
    weights = scratch.take(call.q.dtype, rows, (k + KEYS - 1) // KEYS, 2 * shape.lines, KEYS)
    slots = PARAMS.slots(fields | {"weights": weights})
    weigh, spread = gradient_kernels(shape)
    return FixedLaunches(
        Launch(call, "weigh", weigh, slots, [rows * shape.weighing_blocks]),
        Launch(call, "spread", spread, slots, [rows * (shape.panels // shape.span)]),
        passes.collect_launch(call, call.d_keys),
        scratch=scratch,
    )


LATENT_GRADIENTS = Operation(
    "latent_gradients",
    {
        **dict.fromkeys(("q", "out", "d_out"), Array("rows _ _", vectors=True)),
        **dict.fromkeys(("lse", "d_lse"), Array("rows _")),
        "keys": Array("entries _", vectors=True),
        "slots": Array("rows k"),
        "scale": Option(float),
        "d_q": Array("rows _ _", written=True, vectors=True),
        "deltas": Array("rows _", written=True),
        "d_keys": passes.target_parameter("entries"),
    },
    lambda *_: None,
    [Backend("sm90", "hopper", _launches)],
)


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

    operation, weights = LATENT_GRADIENTS, passes.WEIGHTS

    def __init__(self, q: Tensor, caches: dict[str, Cache], attended: Attended, scale: float) -> None:
        self._buffers, self._scale = [one.buffers[0] for one in caches.values()], scale
        keys = [buffer.flatten(0, 1) for buffer in self._buffers]
        self._keys, self._firsts = keys[0] if len(keys) == 1 else torch.cat(keys), (0, len(keys[0]))
        self._target = Target.of(q.new_zeros(self._keys[:, None].shape, dtype=torch.float32))
        self._runs = attended.runs(passes.room_for(1, q.shape[1], self.weights // len(keys)))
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
        self.operation.run(*inputs, rows.d_q, rows.deltas, self._target, dispatched=True)
