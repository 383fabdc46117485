"""One layer's tensors for one window of text, as a trace file holds them."""

from typing import Any

from torch import Tensor

from keysieve.integrations.transformers.api import disable
from keysieve.integrations.transformers.dense.decoder import Visit, decoder_of, watching
from keysieve.integrations.transformers.dense.interface import causal_sdpa


def trace_of(model: Any, window: Tensor, layer: int, queries: int) -> tuple[dict[str, Tensor], float]:
    """And the softmax's scale. Every layer attends densely, and the model is left disabled."""
    decoder, last = decoder_of(disable(model)), slice(-queries, None)
    tensors, scales = dict[str, Tensor](), list[float]()

    def visit(one: Visit) -> Tensor:
        def attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            out = causal_sdpa(q, k, v, scale)
            tensors.update(q=q[0, last], k=k[0], v=v[0], dense_out=out[0, last])
            scales.append(scale)
            return out

        indexer, inputs = one.module.indexer, (one.hidden[0], *one.angles)
        index_q, weights = indexer.queries(*(part[last] for part in inputs))
        tensors.update(index_q=index_q, index_weights=weights.float() * indexer.scale, index_k=indexer.keys(*inputs))
        return one.run(attention)

    with watching(decoder, [layer], visit):
        decoder(input_ids=window[None].to(decoder.device), use_cache=False)
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, scales[0]
