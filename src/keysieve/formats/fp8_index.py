"""The engines' FP8 index keys: a page holds each token's 128 e4m3 values, and then each token's fp32 scale."""

from keysieve.formats.base import Layout, register
from keysieve.formats.packed import PackedFormat

LAYOUT = Layout(quantized=128, group=128, tail=0, record=128, tail_at=128, scale_plane=128, scale_at=0, scale_stride=4)
FP8_INDEX = PackedFormat("fp8_index", "index", 132, LAYOUT)
register(FP8_INDEX)
