"""`prepare_queries`."""

import torch
from torch import Tensor

from keysieve.ops.gradients.refusal import refuse, wanted
from keysieve.ops.prepare_queries.resolve import PREPARE_QUERIES
from keysieve.runtime import checks
from keysieve.runtime.observe import explainable


@explainable
def prepare_queries(
    q_rope: Tensor,
    index_q: Tensor,
    weights: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    index_cos_sin: Tensor | None = None,
    interleaved: bool = True,
    index_interleaved: bool = False,
    weight_scale: float = 1.0,
    power_of_two_scales: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Rotates both kinds of query, and does to the index queries what `quantize_index_queries` does.

    Returns the rotated `q_rope`, the e4m3 index queries, and the fp32 weights. Nothing is rounded in between.

    Args:
        q_rope: [rows, heads, rope], the part of the attention's queries that rotates. `rope` is a power of two.
        index_q: [rows, index_heads, dim], whose first `rope` dims rotate.
        weights: [rows, index_heads].
        positions: [rows]. A negative one counts as 0, and one past the table gives NaN.
        cos_sin: [positions, rope], each position's cosines and then its sines.
        index_cos_sin: the same for the index queries. By default, `cos_sin`.
        interleaved: whether `q_rope` rotates adjacent dims together, rather than its two halves.
        index_interleaved: the same for the index queries.
        weight_scale: multiplies the weights.
        power_of_two_scales: round the scales up, as vLLM does.
    """
    rotated = torch.empty_like(checks.is_tensor("q_rope", q_rope), memory_format=torch.contiguous_format)
    codes = torch.empty_like(
        checks.is_tensor("index_q", index_q), dtype=checks.FP8, memory_format=torch.contiguous_format
    )
    folded = torch.empty_like(
        checks.is_tensor("weights", weights), dtype=torch.float32, memory_format=torch.contiguous_format
    )
    tables = cos_sin, cos_sin if index_cos_sin is None else index_cos_sin
    options = interleaved, index_interleaved, weight_scale, power_of_two_scales
    PREPARE_QUERIES.run(q_rope, index_q, weights, positions, *tables, *options, rotated, codes, folded)
    if wanted(q_rope, index_q, weights, *tables):
        inputs = {"q_rope": q_rope, "index_q": index_q, "weights": weights}
        refuse("prepare_queries", inputs | {"cos_sin": cos_sin, "index_cos_sin": index_cos_sin}, rotated, folded)
    return rotated, codes, folded
