"""The loss over ranges of a bf16 latent cache: range_target.cu, and for the rest the Triton kernels."""

import functools

import torch

from keysieve.kernels.portable.indexer_loss import ranges
from keysieve.kernels.portable.indexer_loss.range_launch import TARGET_PARAMETERS
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call, FixedLaunches
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.gpu import HOPPER_SHARED_BYTES, Needs
from keysieve.runtime.launch import Launch
from keysieve.runtime.operation import launcher

_HEADS = (16, 32, 64, 128)
_TILE_KEYS, _TILE_N, _CHUNK_N, _STAGES = 128, 128, 8192, 12
_SHARED_BYTES = _STAGES * _TILE_N * 128 + 4 * _CHUNK_N + 1024

PARAMS = params.Struct(
    "PARAMS",
    q=params.TENSOR_MAP,  # of [rows × heads, dim]
    keys=params.STRIDED,
    lse=params.STRIDED,
    **dict.fromkeys(("slots", "ranges"), params.pointer("const int")),
    out=params.matrix("float"),
    **dict.fromkeys(("rows", "key_tiles"), params.WORD),
    scale=params.DOUBLE,
)


@functools.cache
def target_kernel(heads: int, dim: int, page_size: int) -> CudaKernel:
    defines = PARAMS.defines | {"HEADS": heads, "ATOMS": dim // 64, "PAGE_SIZE": page_size, "STAGES": _STAGES}
    defines |= {"TILE_N": _TILE_N, "CHUNK_N": _CHUNK_N, "SHARED_BYTES": _SHARED_BYTES}
    program = Program.of("kernels/sm90/indexer_loss/range_target.cu", "keysieve_loss_target", defines)
    return CudaKernel(program, 3 * 128, _SHARED_BYTES)


def _target(call: Call) -> FixedLaunches:
    q = call.copies.contiguous(call.copies.in_vectors(call.q))
    (rows, heads, dim), key_tiles = q.shape, call.slots.shape[0] // _TILE_KEYS
    as_one_page = params.tensor_map(call.device, q.address, 1, rows * (heads * 2 * dim), rows * heads, 2 * dim, _TILE_N)
    fields = {name: getattr(call, name) for name in ("keys", "lse", "slots", "ranges", "out", "scale")}
    fields |= {"q": as_one_page, "rows": rows, "key_tiles": key_tiles}
    ctas = (rows * heads).ceil_div(_CHUNK_N) * key_tiles
    kernel = target_kernel(heads, dim, call.keys.shape[1])
    return FixedLaunches(Launch(call, "KL target", kernel, PARAMS.slots(fields), [ctas]))


class _OnHopper(ranges.OverRanges):
    target_kernel = staticmethod(launcher("sm90_loss_target", TARGET_PARAMETERS, _target))


def _declines(call: Call) -> str | None:
    latents = getattr(call.cache, "buffer", None)
    if latents is None or latents.dtype != torch.bfloat16 or not latents.in_vectors() or call.q.shape[1] not in _HEADS:
        return f"it takes bf16 latents that each start on a multiple of 16 bytes, and {_HEADS} heads"
    return ranges.declines(call)


FORWARD, BACKWARD = (
    Backend("sm90", functools.partial(ranges.prepare, run), _declines, Needs(("WGMMA", "TMA"), HOPPER_SHARED_BYTES))
    for run in (_OnHopper.run_forward, _OnHopper.run_backward)
)
