"""The shapes at which an engine's own kernel is the faster. docs/benchmarks.md has the figures behind them."""

_MOST_NARROW_HEADS = 16
_MOST_DECODE_ROWS = 256


def loses_to_prefill_kernels(rows: int, heads: int) -> bool:
    """Latent attention, against a prefill kernel on bf16 keys. We lead at 16 heads, and trail at 64 and 128."""
    return heads > _MOST_NARROW_HEADS and rows > _MOST_DECODE_ROWS
