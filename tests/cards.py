"""The facts of the cards that most people have."""

from keysieve.runtime.gpu import Gpu

CARDS = {
    "A100": Gpu((8, 0), 108, l2_bytes=40 << 20),
    "RTX 3090": Gpu((8, 6), 82, l2_bytes=6 << 20),
    "L40S": Gpu((8, 9), 142, l2_bytes=96 << 20),
    "RTX 4090": Gpu((8, 9), 128, l2_bytes=72 << 20),
    "RTX 5090": Gpu((12, 0), 170, l2_bytes=96 << 20),
}
