"""vLLM's top-k kernels, which write positions in place. The workspaces and host lengths are not needed.

The keyword names of `vllm._custom_ops` and those of `torch.ops._C` both work.
"""

import torch
from torch import Tensor

from keysieve import Selection, topk
from keysieve.compat._shared import drop_in
from keysieve.errors import UnsupportedValue
from keysieve.runtime import checks
from keysieve.runtime.overlap import check_outputs

__all__ = ["cooperative_topk", "persistent_topk", "top_k_per_row_decode", "top_k_per_row_prefill"]

_CORE_NAMES = {"scores": "logits", "k": "topk_tokens", "out.positions": "raw_topk_indices"}
_OPERATOR_NAMES = {"indices": "raw_topk_indices", "numRows": "num_rows", "topK": "topk_tokens"}


@drop_in({"scores": "logits", "out.positions": "output"})
def persistent_topk(
    logits: Tensor, lengths: Tensor, output: Tensor, workspace: Tensor | None, k: int, max_seq_len: int
) -> None:
    """`lengths` has an entry for each row, in any shape."""
    checks.is_tensor("output", output)
    if not checks.is_tensor("lengths", lengths).is_contiguous():  # flattening may copy it
        check_outputs({"output": output}, {"lengths": lengths})
    topk(logits, k, lengths=lengths.flatten(), out=Selection(output))


cooperative_topk = persistent_topk


def _check_rows(logits: Tensor, out: Tensor, rows: int, strides: tuple[int, int], **per_row: Tensor) -> None:
    checks.tensor("logits", logits, ("rows", "width"), checks.FLOATS)
    checks.tensor("raw_topk_indices", out, ("rows", "k"), (torch.int32,), logits.device)
    checks.integer("num_rows", rows, 0, len(logits))
    checks.integer("stride0", strides[0], 0)
    checks.integer("stride1", strides[1], 0)
    if strides != logits.stride():
        raise UnsupportedValue(f"stride0 and stride1 are {strides}; keysieve serves only logits' own {logits.stride()}")
    check_outputs({"raw_topk_indices": out}, {"logits": logits, **per_row})


def _first(name: str, values: Tensor, count: int) -> Tensor:
    if len(values) < count:
        raise ValueError(f"{name} has shape {list(values.shape)}; num_rows takes at least {count} entries of it")
    return values[:count]


@drop_in(_CORE_NAMES, _OPERATOR_NAMES | {"rowStarts": "cu_seqlen_ks", "rowEnds": "cu_seqlen_ke"})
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
    bounds, device = {"cu_seqlen_ks": cu_seqlen_ks, "cu_seqlen_ke": cu_seqlen_ke}, _device_of(logits)
    for name, values in bounds.items():
        checks.tensor(name, values, ("rows",), checks.INTEGERS, device)
    _check_rows(logits, raw_topk_indices, num_rows, (stride0, stride1), **bounds)
    starts, ends = (_first(name, values, num_rows) for name, values in bounds.items())
    topk(
        logits[:num_rows], topk_tokens, lengths=ends - starts, starts=starts, out=Selection(raw_topk_indices[:num_rows])
    )


@drop_in(_CORE_NAMES, _OPERATOR_NAMES)
def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seq_lens: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """Each request has `next_n` rows. `seq_lens` is [B, next_n] for each row, or [B] or [B, 1] for each last row."""
    checks.integer("next_n", next_n, 1, limit=checks.MAX_KEYS)
    rank = checks.is_tensor("seq_lens", seq_lens).dim()
    by_row = next_n == 1 or (rank == 2 and seq_lens.shape[1] != 1)
    shape = ("B", next_n if by_row else 1) if rank >= 2 else ("B",)
    checks.tensor("seq_lens", seq_lens, shape, checks.INTEGERS, _device_of(logits))
    _check_rows(logits, raw_topk_indices, num_rows, (stride0, stride1), seq_lens=seq_lens)
    ends = _first("seq_lens", seq_lens, -(-num_rows // next_n))
    if not by_row:
        ends = ends.reshape(-1, 1) + torch.arange(1 - next_n, 1, dtype=ends.dtype, device=ends.device)
    topk(logits[:num_rows], topk_tokens, lengths=ends.flatten()[:num_rows], out=Selection(raw_topk_indices[:num_rows]))


def _device_of(logits: Tensor) -> torch.device:
    checks.on_device("logits", checks.is_tensor("logits", logits), None)
    return logits.device
