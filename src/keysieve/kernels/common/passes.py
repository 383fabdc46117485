"""Taking a long prompt a few rows at a time, so that its scores fit in bounded memory."""

from keysieve.errors import UnsupportedValue
from keysieve.runtime.sizes import ceil_div

DEFAULT_SCRATCH_BYTES = 256 << 20
_ROW_MULTIPLE = 16  # whole tiles of the token scorer
ALLOCATOR_SLACK = 4096  # each region of the scratch is rounded up, and so is the whole


def scratch_width(scores: int) -> int:
    """Score rows are padded to 16 bytes, so that the selection reads them as vectors."""
    return ceil_div(scores, 4) * 4


def rows_that_fit(rows: int, row_bytes: int, capacity: int, scratch_bytes: int) -> int:
    """How many rows to take at once: as few passes as fit, all of about one size."""
    fit = (scratch_bytes - ALLOCATOR_SLACK) // row_bytes
    if fit < 1:
        needed = row_bytes + ALLOCATOR_SLACK
        raise UnsupportedValue(
            f"scratch_bytes is {scratch_bytes}; a capacity of {capacity} keys takes at least {needed}"
        )
    if rows <= fit:
        return max(rows, 1)
    step = _ROW_MULTIPLE if fit >= 2 * _ROW_MULTIPLE else 1
    return ceil_div(ceil_div(rows, ceil_div(rows, fit // step * step)), step) * step


def passes(rows: int, step: int) -> list[tuple[int, int]]:
    """The offset and the count of each."""
    return [(0, rows)] if rows <= step else [(offset, min(step, rows - offset)) for offset in range(0, rows, step)]


def slices(first: int, end: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, end)) for start in range(first, end, step)]
