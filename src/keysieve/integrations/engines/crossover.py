"""The shapes at which an engine's own kernel may be the faster. docs/benchmarks.md has the figures behind them."""

from keysieve.kernels.sm90.attention_fwd.dequant.plan import LEAST_ROWS

_MOST_NARROW_HEADS = 16
_MOST_DECODE_ROWS = 256
_LEAST_WIDE_HEADS = 64
_MOST_KEYS = 1 << 17  # which our workspace holds beside the lists of up to _MOST_ROWS
_MOST_ROWS = 8192


def loses_to_prefill_kernels(rows: int, heads: int, keys: int | None = None) -> bool:
    """Attention from an FP8 cache, against widening its keys once for the step and then a prefill kernel on bf16.

    `keys` bounds those of all the step's requests, if they are DeepSeek-V3.2's latents.
    """
    if keys is not None and keys <= _MOST_KEYS and heads >= _LEAST_WIDE_HEADS and LEAST_ROWS <= rows <= _MOST_ROWS:
        return False
    return heads > _MOST_NARROW_HEADS and rows > _MOST_DECODE_ROWS
