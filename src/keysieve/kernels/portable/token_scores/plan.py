"""The scoring launch configuration, as a pure function of shapes and device facts. scheduler.cuh has the terms."""

from typing import NamedTuple

from keysieve.runtime.gpu import LEAST_SHARED_BYTES, Gpu
from keysieve.runtime.sizes import ceil_div, power_of_two_above, power_of_two_below

KEYS = 32
_MOST_DECODE_ROWS = 8  # of a request
_RUN_BYTES = 64
_QUERY_REGISTERS, _MOST_COLUMNS = 128, 64  # of a thread, and of a warp
_MOST_WARP_ROWS, MOST_GROUP_ROWS = 4, 16
_WARPS_PER_SM = 8  # for which there are registers
_SECTION_GROUPS = 256  # each team adds up its section's lengths
_PREFILL_WAVES = 12
_LEAST_DECODE_TILES, _LEAST_PREFILL_TILES = 2, 8  # for each warp, that repay loading the queries


class Shape(NamedTuple):
    """`query_bytes` and `key_bytes` are those of one head's and one key's values, as stored."""

    heads: int
    query_bytes: int
    key_bytes: int
    to_fp16: bool

    @property
    def steps(self) -> int:
        """The MMAs along the dims."""
        return ceil_div(self.query_bytes, _RUN_BYTES) * (4 if self.to_fp16 else 2)

    @property
    def columns(self) -> int:
        """The pairs of a row and a head whose queries a warp can hold."""
        return min(_MOST_COLUMNS, 8 * power_of_two_below(_QUERY_REGISTERS // (2 * self.steps)))

    @property
    def head_block(self) -> int:
        """It does not depend on the batch, as it fixes the order of the sum, and so a score's bits."""
        return 8 * ceil_div(self.heads, 8 * ceil_div(self.heads, self.columns))


class Tiling(NamedTuple):
    """The fields are the constants of the same names in config.cuh and chunks.cuh."""

    rows: int
    team: int
    warps: int
    stages: int
    reuse: str = "none"

    def shared_bytes(self, shape: Shape) -> int:
        """Each warp has its `Stage`s, and in a team its `Operands`."""
        stage = KEYS * (ceil_div(shape.key_bytes, _RUN_BYTES) * _RUN_BYTES + 4)
        return self.warps * (self.stages * stage + (self.team > 1) * KEYS * (32 * shape.steps + 4))


class ScorePlan(NamedTuple):
    tiling: Tiling
    ctas: int
    group_rows: int
    section_groups: int
    section_teams: int
    least_tiles: int

    def describe(self) -> str:
        return f"{self.tiling.team * self.tiling.rows}-row × {KEYS}-key tiles, {self.ctas} CTAs"


def _warps_on_sm(gpu: Gpu, shape: Shape, tiling: Tiling) -> int:
    return min(_WARPS_PER_SM, tiling.warps * gpu.ctas_that_fit(tiling.shared_bytes(shape)))


def _tiling(gpu: Gpu, shape: Shape, rows_per_request: int) -> Tiling:
    """With as many warps on an SM, in a CTA, and then stages as fit. A team's tiles are a stage of their own."""
    most_rows = min(power_of_two_below(shape.columns // shape.head_block), _MOST_WARP_ROWS)
    rows = min(most_rows, power_of_two_above(rows_per_request))
    teams = {warps: min(warps, power_of_two_above(ceil_div(rows_per_request, rows))) for warps in (4, 2, 1)}
    tilings = [Tiling(rows, team, warps, stages) for warps, team in teams.items() for stages in (1, 2)[team == 1 :]]
    return max(
        (one for one in tilings if one.shared_bytes(shape) <= LEAST_SHARED_BYTES),
        key=lambda one: (_warps_on_sm(gpu, shape, one), one.warps, one.stages),
    )


def plan_scores(
    gpu: Gpu, rows: int, rows_per_request: int, capacity: int, shape: Shape, spans: bool = False
) -> ScorePlan:
    """With `spans`, no two rows need have the same keys in the same place, so each is a group."""
    tiling = _tiling(gpu, shape, 1 if spans else rows_per_request)
    group_rows = min(rows_per_request, tiling.team * tiling.rows)
    if group_rows < rows_per_request:
        tiling = tiling._replace(reuse="l1" if spans else "l2")
    at_once = _warps_on_sm(gpu, shape, tiling) * gpu.multiprocessors // tiling.team
    groups, tiles, decode = ceil_div(rows, group_rows), ceil_div(capacity, KEYS), rows_per_request <= _MOST_DECODE_ROWS
    section_groups = ceil_div(groups, ceil_div(groups, _SECTION_GROUPS)) if decode else 1
    sections = ceil_div(groups, section_groups)
    least = tiling.team * (_LEAST_DECODE_TILES if decode else _LEAST_PREFILL_TILES)
    teams = max(
        1, min(at_once * (1 if decode else _PREFILL_WAVES) // sections, section_groups * ceil_div(tiles, least))
    )
    ctas = ceil_div(sections * teams * tiling.team, tiling.warps)
    return ScorePlan(tiling, ctas, group_rows, section_groups, teams, least if tiles > least else 1)
