"""The query preparation of DeepSeek-V3.2 and GLM-5."""

from torch import Tensor

import keysieve as ks
from keysieve.compat._shared import only
from keysieve.integrations.engines.plugin import EnginesTurn
from keysieve.integrations.engines.trial import will_return


def fused_q(
    positions: Tensor,
    q_pe: Tensor,
    q_pe_cos_sin_cache: Tensor,
    index_q: Tensor | None,
    index_q_cos_sin_cache: Tensor | None,
    ql_nope: Tensor,
    q_scale: Tensor,
    index_weights: Tensor | None,
    index_weights_softmax_scale: float,
    index_weights_head_scale: float,
    has_indexer: bool = True,
    index_rope_interleave: bool = False,
    quantize_mqa: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    only("quantize_mqa", quantize_mqa, False)
    if not has_indexer or index_q is None or index_weights is None:
        raise EnginesTurn("the layer shares another's selection")
    rotated, codes, folded = ks.prepare_queries(
        q_pe,
        index_q,
        index_weights,
        positions,
        q_pe_cos_sin_cache,
        index_cos_sin=index_q_cos_sin_cache,
        index_interleaved=index_rope_interleave,
        weight_scale=index_weights_softmax_scale * index_weights_head_scale,
        power_of_two_scales=True,
    )
    return codes, folded, rotated


def outputs(*_: object, **__: object) -> None:
    """An index query's scale may lie in its e4m3 codes or in its weight, so their product is what must agree."""
    will_return(lambda result, some: some(result[0]).float() * some(result[1])[..., None])
    will_return(lambda result, some: some(result[2]))
