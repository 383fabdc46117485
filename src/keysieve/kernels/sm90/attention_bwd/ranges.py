"""The backward pass over a grouped-query cache's ranges: bwd_range_dq.cu, and bwd_block.cu for dK and dV."""

import functools
from collections.abc import Iterable, Sequence

from keysieve.kernels.common.attention_bwd import Pass
from keysieve.kernels.portable.attention_bwd import block as portable
from keysieve.kernels.portable.attention_bwd.block_schedule import Sorter
from keysieve.kernels.sm90.attention_bwd import grouped
from keysieve.runtime.backends import Backend, Call, FixedLaunches, Prepared
from keysieve.runtime.gpu import HOPPER_SHARED_BYTES, Needs
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Arguments, Array, Option
from keysieve.runtime.symbols import Sizes, given

_TILE_ROWS = 128  # of a dQ item
_HEADS = 1 << 22  # of a pass' rows. Only their statistics take scratch, unless the queries must be copied.
_MOST_SPLITS = 16


class _Dq(Prepared):
    def __init__(self, call: Call) -> None:
        fields = grouped.fields_of(call) | {"d_q": call.d_q, "count": call.items.shape[0]}
        kernel, self._ctas = grouped.dq_kernel(grouped.sizes_of(call)), call.gpu.multiprocessors
        self._launch = Launch(call, "dQ", kernel, grouped.DQ_PARAMS.slots(fields), [given("ctas")])

    def plan(self, sizes: Sizes) -> Sequence[Step]:
        return [(self._launch.bind(ctas=min(sizes.rows, self._ctas)), self._launch, None)]

    def variants(self) -> Iterable[Launch]:
        return [self._launch]


def _dkv(call: Call) -> FixedLaunches:
    return grouped.dkv_launches(call, splits=call.splits, wave=call.gpu.multiprocessors)


_DQ = launcher("sm90_range_backward_dQ", {**portable.PARAMETERS, "d_q": Array("tokens _ _", written=True)}, _Dq)
_DKV = launcher(
    "sm90_range_backward_dKV",
    {**portable.PARAMETERS, **portable.DKV_OUTPUTS, "splits": Option(int, varies=True)},
    _dkv,
)


class _OverRanges(portable.ByBlock):
    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        if args.q.is_contiguous() and args.d_out.out.is_contiguous():
            self._step = max(1, _HEADS // args.q.shape[1])

    def _run(self, some: slice, own: Pass) -> None:
        rows = self._with_stats(self._seen[some], own)
        sorter = Sorter(self._request[some], self._seen[some], self.keys.batch.requests, self._capacity)
        _DQ(*sorter.ranges_for_dq(self._dq._replace(block_m=_TILE_ROWS)), rows, *self._shared, own.d_q)
        if self.found:
            items = sorter.whole_ranges_for_dkv(self._dkv, self._window)
            # A prompt's first tile has twice the average work, and must not take longer than an SM's share.
            splits = min(max(1, round(2 * self._gpu.multiprocessors / len(items.words))), _MOST_SPLITS)
            self._add(items, rows, _DKV, splits, splits=splits)


def _declines(call: Call) -> str | None:
    return grouped.declines(call) if call.blocks is None else "it takes ranges"


BACKEND = Backend(
    "sm90 by range", functools.partial(portable.prepare, _OverRanges), _declines, Needs(("WGMMA",), HOPPER_SHARED_BYTES)
)
