"""The launches of one pass of the backward pass for bf16 latents."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from keysieve.kernels.portable.attention_bwd import fixed_point as passes
from keysieve.kernels.sm90.attention_bwd import plan
from keysieve.kernels.sm90.attention_bwd.plan import Shape
from keysieve.runtime import params
from keysieve.runtime.backends import Call, Prepared
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Array, Option
from keysieve.runtime.symbols import Sizes, given

_STAGES = {"bwd_sort": "sort", "bwd_dq": "dQ", "bwd_dq_wide": "dQ"}
_PLANNED = ("width", "ranges", "least_for_smem", "smem_rows")
PARAMS = params.Struct(
    "PARAMS",
    **dict.fromkeys(("q", "out", "d_out", "lse", "d_lse", "d_q", "deltas"), params.STRIDED),
    keys=params.matrix("const u16"),
    slots=params.matrix("const int"),
    fixed=params.matrix("int"),
    bounds=params.pointer("Bound"),
    summaries=params.pointer("Summary"),
    **dict.fromkeys(("sorted", "starts"), params.pointer("int")),
    **dict.fromkeys(("ds_p", "fragments"), params.pointer("uint4")),
    **dict.fromkeys(("rows", "k", "count", *_PLANNED), params.WORD),  # `count` is that of the keys
    scale=params.DOUBLE,
)


@functools.cache
def gradient_kernels(shape: Shape, for_keys: bool = True) -> dict[str, CudaKernel]:
    """By name, in the order in which they run."""
    kernels = {}

    def add(name: str, threads: int, shared_bytes: int, **own: int) -> None:
        defines = PARAMS.defines | own | {"HEADS": shape.heads, "GROUP": shape.group, "KEY_ATOMS": shape.atoms}
        defines |= {"RANGE": plan.RANGE, "MOST_ROWS": passes.MOST_ROWS, "SHARED_BYTES": shared_bytes}
        defines |= {"FOR_KEYS": int(for_keys)}
        program = Program.of(f"kernels/sm90/attention_bwd/{name}.cu", f"keysieve_{name}", defines)
        kernels[name] = CudaKernel(program, threads, shared_bytes)

    add("bwd_sort", 32 * plan.SORTING_WARPS, plan.SORTING_BYTES, WARPS=plan.SORTING_WARPS, MOST_RANGES=plan.MOST_RANGES)
    name, stages = ("bwd_dq_wide", plan.WIDE_STAGES) if shape.is_wide else ("bwd_dq", plan.STAGES)
    add(name, 3 * 128, shape.dq_bytes, STAGES=stages, GROUPS_AT_ONCE=1 + shape.is_wide)
    if not for_keys:
        return kernels
    add("bwd_dkv_atomic", 128 * shape.warpgroups, shape.atomic_bytes, SPAN=shape.span, WARPGROUPS=shape.warpgroups)
    if (smem_tiling := shape.smem_tiling) is not None:
        add("bwd_dkv_smem", 32 * smem_tiling.warps, plan.SMEM_BYTES, WARPS=smem_tiling.warps, DEPTH=smem_tiling.depth)
    return kernels


class _Launches(Prepared):
    def __init__(self, call: Call) -> None:
        (rows, heads, dim), self._gpu = call.q.shape, call.gpu
        self._shape, self._scratch = shape, scratch = Shape(heads, dim), Scratch(call.device)
        fields: dict[str, Any] = {name: given(name) for name in _PLANNED}
        fields |= {name: call.copies.in_vectors(getattr(call, name)) for name in ("q", "out", "d_out", "d_q", "keys")}
        fields |= {name: getattr(call, name) for name in ("lse", "d_lse", "deltas", "scale")}
        fields |= {"slots": call.copies.dense(call.slots), "k": call.slots.shape[1], "count": call.keys.shape[0]}
        fields |= {"rows": rows, "summaries": scratch.take(torch.int64, rows)}
        fields["sorted"] = scratch.take(torch.int32, rows, given("width"))
        fields["starts"] = scratch.take(torch.int32, rows, given("ranges") + 1)
        if for_keys := call.d_keys is not None:
            fields |= {"fixed": call.d_keys.fixed.permute(0, 2), "bounds": call.d_keys.bounds}
            fields["ds_p"] = scratch.take(call.q.dtype, rows, given("width"), shape.qdo_rows)
            fields["fragments"] = shape.smem_tiling and scratch.take(call.q.dtype, rows, shape.qdo_rows, dim)
        ctas = {
            "bwd_sort": (rows + plan.SORTING_WARPS - 1) // plan.SORTING_WARPS,
            **dict.fromkeys(("bwd_dq", "bwd_dq_wide"), given("dq_ctas")),
            "bwd_dkv_atomic": rows * (shape.atoms // shape.span),
            "bwd_dkv_smem": given("smem_ctas"),
        }
        slots, kernels = PARAMS.slots(fields), gradient_kernels(shape, for_keys)
        self._launches = [
            Launch(call, _STAGES.get(name, "dKV"), kernel, slots, [ctas[name]]) for name, kernel in kernels.items()
        ]
        if for_keys:
            self._launches.append(passes.convert_launch(call, call.d_keys, passes.MOST_ROWS))

    def plan(self, sizes: Sizes) -> Sequence[Step]:
        values = plan.plan_for(self._shape, sizes.rows, sizes.k, sizes.entries, self._gpu.multiprocessors)._asdict()
        launches = [one for one in self._launches if one.kernel.name != "keysieve_bwd_dkv_smem" or values["smem_ctas"]]
        return self._scratch.steps(**values) + [(one.bind(**values), one, None) for one in launches]

    def variants(self) -> Iterable[Launch]:
        return self._launches


launch_pass = launcher(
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
    _Launches,
)
