"""Describing caches and outputs to the Triton kernels' core."""

from typing import Any, NamedTuple

from keysieve.kernels.common.sources import Source
from keysieve.kernels.common.splits import Targets
from keysieve.runtime.gpu import Gpu
from keysieve.runtime.sizes import dot_side
from keysieve.runtime.triton_kernels import with_stride


class Shape(NamedTuple):
    kv_heads: int
    group: int
    head_block: int
    keys: int
    dim: int
    dim_block: int
    value_dim: int
    value_block: int
    native_fp8: bool


def shape_of(gpu: Gpu, source: Source, heads: int, head_block: int, keys: int) -> Shape:
    dims = (source.dim, dot_side(source.dim), source.value_dim, dot_side(source.value_dim))
    return Shape(source.kv_heads, heads // source.kv_heads, head_block, keys, *dims, gpu.uses("FP8"))


def tensors_of(source: Source) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The keys and the values."""
    keys, values = source.keys, source.values
    assert values is not None
    return (keys, *keys.strides, source.key_scale), (values, *values.strides, source.value_scale)


def target_arguments(targets: Targets) -> dict[str, Any]:
    """The kernels take the axis of parts first."""
    out, lse = targets.out.permute(2, 0, 1, 3), targets.lse.permute(2, 0, 1)
    arguments = {"out": out, "lse": lse}
    return arguments | dict(zip(("sinks", "sink_stride"), with_stride(targets.sinks), strict=True))
