"""The sizes of the kernels, from the heads and dims, and how a pass is shared among their CTAs."""

from typing import NamedTuple

from keysieve.caches.latent import VALUE_DIM
from keysieve.kernels.sm90.attention_fwd.plan import ATOM_DIMS, KEYS
from keysieve.runtime.sizes import ceil_div

_ROW_BYTES, _ATOM_ALIGNMENT, _MOST_SHARED_BYTES = 128, 1024, 227 << 10
STAGES, WIDE_STAGES = 3, 10  # of tiles of keys, and of their atoms
REPEATS_BYTES = 8 << 10
RANGE = 760  # slots. Their sums fit in 196 KiB, which leaves L1 enough for the loads in flight.
MOST_RANGES, SORTING_WARPS = 512, 4
SORTING_BYTES = SORTING_WARPS * (4 * MOST_RANGES + REPEATS_BYTES)
SMEM_BYTES = (RANGE + 2) * 4 * (ATOM_DIMS + 1)
_SMEM_WAVES = 8  # ranges differ in how often they are listed, and many CTAs even that out


class SmemTiling(NamedTuple):
    """bwd_dkv_smem.cu takes a row that has `least` entries, on average, in each range that it has any in.

    With fewer, reading its Q and dO once for each range costs more than the atomics in L2 do.
    """

    warps: int
    depth: int
    least: int


_SMEM_TILINGS = {
    32: SmemTiling(16, 4, 10),
    64: SmemTiling(12, 2, 21),
    128: SmemTiling(8, 2, 30),
}  # by `qdo_rows`; no more fit


class Shape(NamedTuple):
    heads: int
    dim: int

    @property
    def atoms(self) -> int:
        return self.dim // ATOM_DIMS

    @property
    def group(self) -> int:
        """The heads that one warpgroup takes at once."""
        return 16 if self.heads <= 16 else 32

    @property
    def groups(self) -> int:
        return ceil_div(self.heads, self.group)

    @property
    def is_wide(self) -> bool:
        """Whether bwd_dq_wide.cu takes two groups at once, in place of bwd_dq.cu."""
        return self.groups % 2 == 0

    @property
    def qdo_rows(self) -> int:
        """A query and a d_out for each head, padded."""
        return 2 * self.group * self.groups

    @property
    def dq_bytes(self) -> int:
        """The last term has room for `max_abs` and the barriers."""
        if self.is_wide:
            return (WIDE_STAGES + 2 * (VALUE_DIM // ATOM_DIMS + 1)) * KEYS * _ROW_BYTES + _ATOM_ALIGNMENT
        return (STAGES * KEYS * self.atoms + 2 * self.group) * _ROW_BYTES + _ATOM_ALIGNMENT

    @property
    def span(self) -> int:
        """The atoms that a CTA of bwd_dkv_atomic.cu takes."""
        return 3 if self.atoms % 3 == 0 else 2

    def _atomic_bytes(self, warpgroups: int) -> int:
        return self.span * self.qdo_rows * _ROW_BYTES + warpgroups * KEYS * (4 * ATOM_DIMS * self.span + 32)

    @property
    def warpgroups(self) -> int:
        """Of such a CTA. An SM has at least two, in two CTAs if those fit."""
        return 1 if 2 * self._atomic_bytes(1) < _MOST_SHARED_BYTES else 2

    @property
    def atomic_bytes(self) -> int:
        return self._atomic_bytes(self.warpgroups)

    @property
    def smem_tiling(self) -> SmemTiling | None:
        return _SMEM_TILINGS.get(self.qdo_rows)


class Plan(NamedTuple):
    """`width` is that of a sorted list. Too many slots count as one range, and all go to bwd_dkv_atomic.cu."""

    width: int
    dq_ctas: int
    ranges: int = 1
    least_for_smem: int = 0
    smem_rows: int = 0  # of a CTA
    smem_ctas: int = 0


def plan_for(shape: Shape, rows: int, k: int, slots: int, multiprocessors: int) -> Plan:
    width = (k + 8) // KEYS * KEYS + KEYS  # bwd_dkv_smem.cu's last tile reads past the list
    plan, ranges = Plan(width, min(rows * shape.groups // (1 + shape.is_wide), multiprocessors)), ceil_div(slots, RANGE)
    if not 0 < ranges <= MOST_RANGES:
        return plan
    if shape.smem_tiling is None:
        return plan._replace(ranges=ranges)
    warps, _, least = shape.smem_tiling
    runs = ceil_div(_SMEM_WAVES * multiprocessors, ranges * shape.atoms)
    each = warps * min(32, ceil_div(rows, runs * warps))
    return Plan(*plan[:2], ranges, least, each, ceil_div(rows, each) * ranges * shape.atoms)
