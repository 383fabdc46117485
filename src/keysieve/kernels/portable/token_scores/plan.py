"""The scoring launch configuration, as a pure function of shapes and device facts. scheduler.cuh has the terms."""

from typing import NamedTuple

from keysieve.runtime.gpu import LEAST_SHARED_BYTES, Gpu
from keysieve.runtime.sizes import ceil_div, power_of_two_above, power_of_two_below

KEYS = 32
MOST_DECODE_ROWS = 8  # of a request
_RUN_BYTES = 64
_QUERY_REGISTERS, _MOST_COLUMNS = 128, 64  # of a thread, and of a warp
_MOST_WARP_ROWS = 4
_WARPS_PER_SM = 8  # for which there are registers
_MOST_STAGES = 4
_SECTION_GROUPS = 256  # each team adds up its section's lengths
_PREFILL_WAVES = 6
_LEAST_DECODE_TILES, _LEAST_PREFILL_TILES = 2, 32  # that repay loading the queries


class Shape(NamedTuple):
    """`query_bytes` and `key_bytes` are those of one head's and one key's values, as stored."""

    heads: int
    query_bytes: int
    key_bytes: int
    to_fp16: bool

    @property
    def columns(self) -> int:
        """The pairs of a row and a head whose queries a warp can hold."""
        registers = ceil_div(self.query_bytes, _RUN_BYTES) * (8 if self.to_fp16 else 4)  # for 8 columns
        return min(_MOST_COLUMNS, 8 * power_of_two_below(_QUERY_REGISTERS // registers))

    @property
    def head_block(self) -> int:
        """It does not depend on the batch, as it fixes the order of the sum, and so a score's bits."""
        return 8 * ceil_div(self.heads, 8 * ceil_div(self.heads, self.columns))

    @property
    def stage_bytes(self) -> int:
        return KEYS * (ceil_div(self.key_bytes, _RUN_BYTES) * _RUN_BYTES + 4)


class Tiling(NamedTuple):
    """The fields are the constants of the same names in config.cuh and chunks.cuh."""

    rows: int
    warps: int
    stages: int
    reuse: str


class ScorePlan(NamedTuple):
    tiling: Tiling
    ctas: int
    group_rows: int
    section_groups: int
    section_teams: int
    least_tiles: int

    def describe(self) -> str:
        return f"{self.tiling.rows}-row × {KEYS}-key tiles for each warp, {self.ctas} CTAs"


def _pipelines(gpu: Gpu, stage_bytes: int) -> tuple[int, int, int]:
    """The warps on an SM, those of a CTA, and their stages: as many of each as fit, in that order."""
    return max(
        (min(_WARPS_PER_SM, warps * gpu.ctas_that_fit(warps * stages * stage_bytes)), warps, stages)
        for warps in (4, 2, 1)
        for stages in range(2, _MOST_STAGES + 1)
        if warps * stages * stage_bytes <= LEAST_SHARED_BYTES
    )


def plan_scores(
    gpu: Gpu, rows: int, rows_per_request: int, capacity: int, shape: Shape, share: bool = True
) -> ScorePlan:
    """Without `share`, no two rows have the same keys in the same place, so a warp takes one."""
    on_sm, warps, stages = _pipelines(gpu, shape.stage_bytes)
    most_rows = min(power_of_two_below(shape.columns // shape.head_block), _MOST_WARP_ROWS) if share else 1
    warp_rows = min(most_rows, power_of_two_above(rows_per_request))
    at_once, tiles = on_sm * gpu.multiprocessors, ceil_div(capacity, KEYS)
    decode = rows_per_request <= MOST_DECODE_ROWS
    group_rows = rows_per_request if decode else warp_rows
    groups, team_warps = ceil_div(rows, group_rows), ceil_div(group_rows, warp_rows)
    sections = ceil_div(groups, _SECTION_GROUPS) if decode else groups
    least = _LEAST_DECODE_TILES if decode else _LEAST_PREFILL_TILES
    wanted = at_once // team_warps * (1 if decode else _PREFILL_WAVES) // sections
    section_groups = ceil_div(groups, sections)
    teams = max(1, min(wanted, section_groups * ceil_div(tiles, least)))
    tiling = Tiling(warp_rows, warps, stages, "none" if rows_per_request <= warp_rows else "l1")
    ctas = ceil_div(ceil_div(groups, section_groups) * teams * team_warps, warps)
    return ScorePlan(tiling, ctas, group_rows, section_groups, teams, least if tiles > least else 1)
