"""DeepSeek-V4's FP8 latents: a page holds each token's 448 e4m3 and 64 bf16 values, and then each token's exponents."""

from keysieve.formats.base import Layout, register
from keysieve.formats.packed import PackedFormat

LAYOUT = Layout(
    quantized=448,
    group=64,
    tail=64,
    record=576,
    tail_at=448,
    scale_plane=576,
    scale_at=0,
    scale_stride=8,  # seven scales and a byte of padding
    exponent_scales=True,
)
FP8_V4 = PackedFormat("fp8_v4", "latent", 584, LAYOUT, page_multiple=LAYOUT.record)
register(FP8_V4)
