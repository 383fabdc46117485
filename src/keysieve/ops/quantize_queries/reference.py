"""The definition of `quantize_index_queries`."""

from torch import Tensor

from keysieve.formats.quantization import quantize


def quantize_queries(q: Tensor, weights: Tensor, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    codes, scales = quantize(q, power_of_two)
    return codes, weights.float() * scales
