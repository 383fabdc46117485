"""How chunks.cuh may read a tensor."""

import math

from keysieve.runtime.symbols import VECTOR_BYTES, Operand, multiple_of

_WORD_BYTES = 4


def access_of(rows: Operand, *offsets: int) -> str:
    """The `Access` for the last axis of `rows`, which is also read from these byte `offsets` on."""
    steps = [step for size, step in zip(rows.shape[:-1], rows.byte_strides, strict=False) if size != 1]
    multiple = math.gcd(*map(multiple_of, (rows.address, *steps)), rows.shape[-1] * rows.dtype.itemsize, *offsets)
    if not rows.dense or multiple % _WORD_BYTES:
        return "elements"
    return "words" if multiple % VECTOR_BYTES else "vectors"
