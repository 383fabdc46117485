"""DeepSeek-V3.2's and GLM-5's FP8 latents: a token is 512 e4m3 values, their four fp32 scales, and 64 bf16 values."""

from keysieve.formats.base import Layout, register
from keysieve.formats.packed import PackedFormat

LAYOUT = Layout(
    quantized=512, group=128, tail=64, record=656, tail_at=528, scale_plane=0, scale_at=512, scale_stride=656
)
FP8_V32 = PackedFormat("fp8_v32", "latent", 656, LAYOUT)
register(FP8_V32)
