"""Describing caches and outputs to the Triton kernels' core."""

from typing import Any, NamedTuple

from keysieve.caches.base import ROPE_DIM
from keysieve.kernels.common.sources import Source, sources_of
from keysieve.kernels.common.splits import Targets
from keysieve.runtime.backends import Call
from keysieve.runtime.gpu import Gpu
from keysieve.runtime.sizes import dot_side
from keysieve.runtime.triton_kernels import with_stride


class Shape(NamedTuple):
    kv_heads: int
    group: int
    head_block: int
    keys: int
    main: int
    main_block: int
    tail: int
    value_dim: int
    value_block: int
    tail_is_value: bool
    native_fp8: bool


def declines(call: Call) -> str | None:
    """The core reads plain tensors, and latents of grouped e4m3 with a bf16 tail or none."""
    for source in sources_of(call):
        layout = source.format.layout
        if source.format.width is not None and (layout is None or layout.tail not in (0, ROPE_DIM) or layout.bits != 8):
            return f"it does not read the format {source.format.name}"
    return None


def shape_of(gpu: Gpu, source: Source, heads: int, head_block: int, keys: int) -> Shape:
    tail = ROPE_DIM if source.values is None else 0
    main = source.dim - tail
    value = min(main, source.value_dim) if tail else source.value_dim
    return Shape(
        kv_heads=source.kv_heads,
        group=heads // source.kv_heads,
        head_block=head_block,
        keys=keys,
        main=main,
        main_block=dot_side(main),
        tail=tail,
        value_dim=value,
        value_block=dot_side(value),
        tail_is_value=value < source.value_dim,
        native_fp8=gpu.uses("FP8"),
    )


def tensors_of(source: Source) -> tuple[tuple[Any, ...], tuple[Any, ...] | None]:
    """The keys, and the values if they are stored apart."""
    keys, values = source.keys, source.values
    if values is None:
        return (keys, *keys.permute(0, 1, None, -1).strides, source.key_scale), None
    return (keys, *keys.strides, source.key_scale), (values, *values.strides, source.value_scale)


def target_arguments(targets: Targets) -> dict[str, Any]:
    """The kernels take the axis of parts first."""
    out, lse = targets.out.permute(2, 0, 1, 3), targets.lse.permute(2, 0, 1)
    arguments = {"out": out, "lse": lse}
    return arguments | dict(zip(("sinks", "sink_stride"), with_stride(targets.sinks), strict=True))
