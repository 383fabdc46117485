"""All of a pass' gradients for bf16 latents. docs/training.md explains the kernels."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from keysieve.ops.attention.backward import passes
from keysieve.ops.attention.backward.sm90 import plan
from keysieve.ops.attention.backward.sm90.plan import Shape
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Option
from keysieve.runtime.symbols import Sizes, given

_PLANNED = ("width", "ranges", "least_tallied", "tallied_rows")
PARAMS = params.Struct(
    "PARAMS",
    **dict.fromkeys(("q", "out", "d_out", "lse", "d_lse", "d_q", "deltas"), params.STRIDED),
    keys=params.matrix("const u16"),
    slots=params.matrix("const int"),
    integers=params.matrix("int"),
    bounds=params.pointer("Bound"),
    summaries=params.pointer("Summary"),
    **dict.fromkeys(("sorted", "starts"), params.pointer("int")),
    **dict.fromkeys(("weights", "fragments"), params.pointer("uint4")),
    **dict.fromkeys(("rows", "k", "count", *_PLANNED), params.WORD),  # `count` is that of the keys
    scale=params.DOUBLE,
)


@functools.cache
def gradient_kernels(shape: Shape) -> dict[str, CudaKernel]:
    """By name, in the order in which they run."""
    kernels = {}

    def add(name: str, threads: int, shared_bytes: int, **own: int) -> None:
        defines = PARAMS.defines | own | {"HEADS": shape.heads, "GROUP": shape.group, "KEY_PANELS": shape.panels}
        defines |= {"RANGE": plan.RANGE, "LEAST_COUNT": plan.LEAST_COUNT, "SHARED_BYTES": shared_bytes}
        program = Program.of(f"ops/attention/backward/sm90/{name}.cu", f"keysieve_{name}", defines)
        kernels[name] = CudaKernel(program, threads, shared_bytes)

    add("sort", 32 * plan.SORTING_WARPS, plan.SORTING_BYTES, WARPS=plan.SORTING_WARPS, MOST_RANGES=plan.MOST_RANGES)
    add("weigh", 3 * 128, shape.weighing_bytes, STAGES=plan.STAGES)
    add("spread", 128 * shape.teams, shape.spreading_bytes, SPAN=shape.span, TEAMS=shape.teams)
    if (tally := shape.tally) is not None:
        add("tally", 32 * tally.warps, plan.TALLYING_BYTES, WARPS=tally.warps, DEPTH=tally.depth)
    return kernels


class _Launches:
    def __init__(self, call: Call) -> None:
        (rows, heads, dim), self._gpu = call.q.shape, call.gpu
        self._shape, self._scratch = shape, scratch = Shape(heads, dim), Scratch(call.device)
        fields: dict[str, Any] = {name: given(name) for name in _PLANNED}
        fields |= {name: call.copies.in_vectors(getattr(call, name)) for name in ("q", "out", "d_out", "d_q", "keys")}
        fields |= {name: getattr(call, name) for name in ("lse", "d_lse", "deltas", "scale")}
        fields |= {"slots": call.copies.dense(call.slots), "k": call.slots.shape[1], "count": call.keys.shape[0]}
        fields |= {"rows": rows, "integers": call.d_keys.integers.permute(0, 2), "bounds": call.d_keys.bounds}
        fields["summaries"] = scratch.take(torch.int64, rows)
        fields["sorted"] = scratch.take(torch.int32, rows, given("width"))
        fields["starts"] = scratch.take(torch.int32, rows, given("ranges") + 1)
        fields["weights"] = scratch.take(call.q.dtype, rows, given("width"), shape.lines)
        fields["fragments"] = shape.tally and scratch.take(call.q.dtype, rows, shape.lines, dim)
        blocks = {
            "sort": (rows + plan.SORTING_WARPS - 1) // plan.SORTING_WARPS,
            "weigh": given("weighing_blocks"),
            "spread": rows * (shape.panels // shape.span),
            "tally": given("tallying_blocks"),
        }
        slots, kernels = PARAMS.slots(fields), gradient_kernels(shape)
        self._launches = [Launch(call, name, kernel, slots, [blocks[name]]) for name, kernel in kernels.items()]
        self._launches.append(passes.collect_launch(call, call.d_keys, plan.LEAST_COUNT))

    def plan(self, sizes: Sizes) -> Sequence[Step]:
        values = plan.plan_for(self._shape, sizes.rows, sizes.k, sizes.entries, self._gpu.multiprocessors)._asdict()
        launches = [one for one in self._launches if one.stage != "tally" or values["tallying_blocks"]]
        return self._scratch.steps(**values) + [(one.bind(**values), one, None) for one in launches]

    def variants(self) -> Iterable[Launch]:
        return self._launches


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
    [Backend("sm90", "hopper", _Launches)],
)
