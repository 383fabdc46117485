"""The sizes of the kernels, from the heads and dims, and how a pass is shared among their blocks."""

from typing import NamedTuple

from keysieve.ops.attention.sm90.plan import KEYS, PANEL_DIMS
from keysieve.runtime.sizes import ceil_div

_LINE_BYTES, _PANEL_ALIGNMENT, _MOST_SHARED_BYTES = 128, 1024, 227 << 10
STAGES = 3
LEAST_COUNT = 256  # in a key's unit. One listing then adds less than 2 ** 22, which an addition of floats can round.
RANGE = 760  # slots. Their sums fit in 196 KiB, which leaves L1 enough for the loads in flight.
MOST_RANGES, SORTING_WARPS = 512, 4
SORTING_BYTES = 4 * SORTING_WARPS * MOST_RANGES
TALLYING_BYTES = (RANGE + 2) * 4 * (PANEL_DIMS + 1)
_TALLYING_WAVES = 8  # ranges differ in how often they are listed, and many blocks even that out


class Tally(NamedTuple):
    """A row is tallied if it has `least` entries, on average, in each range that it has any in.

    With fewer, reading its lines once for each range costs more than the additions in L2 do.
    """

    warps: int
    depth: int
    least: int


_TALLIES = {32: Tally(16, 4, 10), 64: Tally(12, 2, 21), 128: Tally(8, 2, 61)}  # by lines. No more fit in registers.


class Shape(NamedTuple):
    heads: int
    dim: int

    @property
    def panels(self) -> int:
        return self.dim // PANEL_DIMS

    @property
    def group(self) -> int:
        """The heads that a block weighs at once."""
        return 16 if self.heads <= 16 else 32

    @property
    def groups(self) -> int:
        return ceil_div(self.heads, self.group)

    @property
    def lines(self) -> int:
        """A query and a d_out for each head, padded."""
        return 2 * self.group * self.groups

    @property
    def weighing_bytes(self) -> int:
        """The last term has room for the lines' sizes and the barriers."""
        return (STAGES * KEYS * self.panels + 2 * self.group) * _LINE_BYTES + _PANEL_ALIGNMENT

    @property
    def span(self) -> int:
        """The panels that a block spreads."""
        return 3 if self.panels % 3 == 0 else 2

    def _spreading_bytes(self, teams: int) -> int:
        return self.span * self.lines * _LINE_BYTES + teams * KEYS * (4 * PANEL_DIMS * self.span + 32)

    @property
    def teams(self) -> int:
        """The warpgroups of a block that spreads. An SM has at least two, in two blocks if those fit."""
        return 1 if 2 * self._spreading_bytes(1) < _MOST_SHARED_BYTES else 2

    @property
    def spreading_bytes(self) -> int:
        return self._spreading_bytes(self.teams)

    @property
    def tally(self) -> Tally | None:
        return _TALLIES.get(self.lines)


class Plan(NamedTuple):
    """`width` is that of a sorted list. Too many slots count as one range, and are not tallied."""

    width: int
    weighing_blocks: int
    ranges: int = 1
    least_tallied: int = 0
    tallied_rows: int = 0  # of a block
    tallying_blocks: int = 0


def plan_for(shape: Shape, rows: int, k: int, slots: int, multiprocessors: int) -> Plan:
    width = (k + 8) // KEYS * KEYS + KEYS  # a tally's last tile reads past the list
    plan, ranges = Plan(width, min(rows * shape.groups, multiprocessors)), ceil_div(slots, RANGE)
    if not 0 < ranges <= MOST_RANGES:
        return plan
    if shape.tally is None:
        return plan._replace(ranges=ranges)
    warps, _, least = shape.tally
    runs = ceil_div(_TALLYING_WAVES * multiprocessors, ranges * shape.panels)
    each = warps * min(32, ceil_div(rows, runs * warps))
    return Plan(*plan[:2], ranges, least, each, ceil_div(rows, each) * ranges * shape.panels)
