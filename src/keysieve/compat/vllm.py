"""vLLM's top-k kernels, which write positions in place. The workspaces and host lengths are not needed."""

from torch import Tensor

from keysieve import Selection, topk
from keysieve.errors import UnsupportedValue
from keysieve.runtime import checks

__all__ = ["cooperative_topk", "persistent_topk", "top_k_per_row_prefill"]


def persistent_topk(
    logits: Tensor, lengths: Tensor, output: Tensor, workspace: Tensor | None, k: int, max_seq_len: int
) -> None:
    """`lengths` has an entry for each row, in any shape."""
    topk(logits, k, lengths=lengths.flatten(), out=Selection(output))


cooperative_topk = persistent_topk


def top_k_per_row_prefill(
    logits: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """Selects within each row's [start, end). Positions count from the start."""
    checks.tensor("logits", logits, ("rows", "width"), checks.FLOATS)
    checks.integer("num_rows", num_rows, 0, len(logits))
    if (stride0, stride1) != logits.stride():
        raise UnsupportedValue(
            f"stride0 and stride1 are {stride0, stride1}; keysieve serves only logits' own {logits.stride()}"
        )
    starts, out = cu_seqlen_ks[:num_rows], Selection(raw_topk_indices[:num_rows])
    topk(logits[:num_rows], topk_tokens, lengths=cu_seqlen_ke[:num_rows] - starts, starts=starts, out=out)
