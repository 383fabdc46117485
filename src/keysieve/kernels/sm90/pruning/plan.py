"""When to prune, and the tiles of its kernels, as a pure function of shapes."""

from keysieve.kernels.sm90.token_scores.plan import DIM, KEYS, Keys, Tiling, tiling_for
from keysieve.kernels.topk.plan import longest_list

COLUMNS, BOUND_ROWS = 8, 64  # those of a CTA
FOLD_WARPS = 4
BOUND_WORDS = 8  # of a `RowBound`
LEAST_HEADS = 16
MIN_KEYS, MIN_ROWS = 1 << 16, 256
_MOST_CACHE_BYTES = 16 << 32  # listed.cu counts vectors in 32 bits
# A row is worth a bound if at most this share of its probes pass it, and a list is used while it has at most that.
ROW_PERCENT, LIST_PERCENT = 40, 75
DEVIATIONS = 3  # of a promising row's threshold
ALIKE_PERCENT = 6  # of a head, that another must explain. Among random heads it is 2.5.


def row_bytes(keys: Keys) -> int:
    """Of its columns and its bound."""
    return COLUMNS * keys.size + 4 * BOUND_WORDS


def fold_shared_bytes(heads: int) -> int:
    """The size of `SharedStorage` in fold.cu."""
    return FOLD_WARPS * (COLUMNS * DIM + 7 * 4 * max(32, heads) + 16)


def bound_tiling(keys: Keys) -> Tiling:
    return Tiling(COLUMNS, BOUND_ROWS // 2, True, keys, filters=True)


def full_tiling(heads: int, keys: Keys) -> Tiling:
    """The scorer's in a prompt. Each of its warpgroups has the rows of one list."""
    return tiling_for(BOUND_ROWS, heads, keys=keys)._replace(filters=True)


def list_room(full: Tiling, buffer: int, k: int) -> int:
    """A list lies in what its rows' candidates leave of their buffers."""
    return full.rows * ((buffer - 2 * longest_list(k)) // KEYS * KEYS)


def min_keys(full: Tiling) -> int:
    """The least capacity. With 16 heads the bound is half of the work, and bf16 leaves small staging buffers."""
    return MIN_KEYS * (2 if full.heads == LEAST_HEADS or full.keys.size > DIM else 1)


def declines(rows: int, rows_per_request: int, cache_bytes: int) -> str | None:
    if cache_bytes > _MOST_CACHE_BYTES:
        return f"it takes a cache of at most {_MOST_CACHE_BYTES >> 30} GiB"
    if rows < MIN_ROWS or rows_per_request < BOUND_ROWS:
        return f"it takes {MIN_ROWS} rows or more, and {BOUND_ROWS} for each request"
    return None
