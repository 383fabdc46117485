"""Adding work tiles' partial gradients to their keys'. Several may have one key, as requests may share pages."""

from collections.abc import Iterable

import triton
import triton.language as tl
from torch import Tensor

from keysieve.runtime.backends import Call, FixedLaunches
from keysieve.runtime.checks import MAX_SLOTS
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Array
from keysieve.runtime.sizes import power_of_two_above
from keysieve.runtime.triton_kernels import triton_launch

_TILE = 16


@triton.jit
def add_partials_kernel(
    places: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    partials: tl.tensor,
    totals: tl.tensor,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`places` ascend. The first of each run of equal ones adds the whole run, in its order."""
    index, dim = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, DIM_BLOCK)[None, :]
    place = tl.load(places + index, index < count, -1)
    is_first = (place >= 0) & (place != tl.load(places + index - 1, (index > 0) & (index < count), -1))
    own, adds = totals + place.to(tl.int64)[:, None] * DIM + dim, is_first
    acc = tl.load(own, is_first[:, None] & (dim < DIM), 0.0)
    while tl.max(adds.to(tl.int32)) > 0:
        acc += tl.load(
            partials + tl.load(order + index, adds, 0)[:, None] * DIM + dim, adds[:, None] & (dim < DIM), 0.0
        )
        index += 1
        adds &= tl.load(places + index, index < count, -1) == place
    tl.store(own, acc, is_first[:, None] & (dim < DIM))


def _launches(call: Call) -> FixedLaunches:
    count, dim = call.partials.shape
    arguments = {name: getattr(call, name) for name in ("places", "order", "partials", "totals")}
    arguments |= {"count": count, "DIM": dim, "DIM_BLOCK": power_of_two_above(dim), "TILE": _TILE}
    return FixedLaunches(triton_launch(call, "add partials", add_partials_kernel, [count.ceil_div(_TILE)], arguments))


_ADD = launcher(
    "add_partials",
    {
        **dict.fromkeys(("places", "order"), Array("rows")),
        "partials": Array("rows _", vectors=True),
        "totals": Array("keys _", written=True, vectors=True),
    },
    _launches,
)


def add_partials(places: Tensor, count: int, pairs: Iterable[tuple[Tensor | None, Tensor]]) -> None:
    """Each pair has totals [count, dim], unless those are not asked for, and what to add at `places`, or -1."""
    in_order = (places.int() if count < MAX_SLOTS else places).flatten().sort(stable=True)
    for totals, partials in pairs:
        if totals is not None:
            _ADD(*in_order, partials.flatten(0, -2), totals.flatten(0, -2))
