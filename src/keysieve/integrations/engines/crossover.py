"""The shapes at which an engine's own kernel may be the faster. docs/benchmarks.md has the figures behind them."""

_MOST_NARROW_HEADS = 16
_MOST_DECODE_ROWS = 256
# Beyond those, we are ahead where our workspace holds the keys, and the wide kernel has enough to do.
_LEAST_HEADS, _LEAST_ROWS, _MOST_QUERIES, _MOST_KEYS = 64, 2048, 1 << 19, 1 << 17


def loses_to_prefill_kernels(rows: int, heads: int, keys: int | None = None) -> bool:
    """Attention from an FP8 cache, against widening its keys once for the step and then a prefill kernel on bf16.

    `keys` bounds those of all the step's requests, if they are DeepSeek-V3.2's latents.
    """
    fits = keys is not None and keys <= _MOST_KEYS and rows * heads <= _MOST_QUERIES
    if fits and heads >= _LEAST_HEADS and rows >= _LEAST_ROWS:
        return False
    return heads > _MOST_NARROW_HEADS and rows > _MOST_DECODE_ROWS
