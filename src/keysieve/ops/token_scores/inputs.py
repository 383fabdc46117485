"""The arguments that `index_scores` and `select_tokens` share, and what a scorer takes of them."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from keysieve import formats
from keysieve.batch.host import Batch, check_batch
from keysieve.batch.parameter import BATCH, PagedBatch
from keysieve.caches.index import IndexCache, check_index_queries
from keysieve.caches.write import key_cache
from keysieve.ops.quantize_queries.portable import quantizer
from keysieve.runtime import checks
from keysieve.runtime.backends import Call
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.signature import Array, Group, Leaf
from keysieve.runtime.symbols import COUNT, OFFSET, STEP, Operand, Sizes

_WEIGHTS_IN_A_VECTOR = 4
AXES = ("rows", "heads", "dim")
PARAMETERS: dict[str, Leaf | Group] = {
    "q": Array("rows _ _", vectors=True),
    "weights": Array("rows _", vectors=True),
    "cache": key_cache(IndexCache),
    "batch": BATCH,
}


def check(q: Tensor, weights: Tensor, cache: IndexCache, batch: Batch) -> None:
    check_index_queries(q, cache)
    checks.tensor("weights", weights, q.shape[:2], checks.FLOATS, q.device)
    check_batch(batch, q)


def needs_quantizing(q_dtype: torch.dtype, format: str) -> bool:
    return formats.named(format).quantized and q_dtype != checks.FP8


class Inputs:
    """A pass's rows of `q` and `weights`, which go through scratch if the scorer cannot take them as they are.

    Args:
        in_vectors: whether the scorer needs fp32 weights, and both of them `Operand.in_vectors`. Weights that
            fill no whole vectors need only be dense.
        batch: in place of the call's.

    Attributes:
        row_bytes: the scratch that they take for each row.
    """

    def __init__(self, call: Call, scratch: Scratch, in_vectors: bool, batch: PagedBatch | None = None) -> None:
        self.call, self.cache = call, call.cache
        self.batch = batch or PagedBatch(call.batch, call.cache.buffer.shape[1])
        _, self.heads, dim = call.q.shape
        q, weights, format = call.q, call.weights, formats.named(call.cache.format)
        singly = self.heads % _WEIGHTS_IN_A_VECTOR
        if in_vectors and not format.quantized:
            q = call.copies.in_vectors(q)
            weights = (call.copies.dense if singly else call.copies.in_vectors)(weights, torch.float32)
        q, weights = q.skip(OFFSET), weights.skip(OFFSET)
        self.q: Operand = q
        self.weights: Operand = weights
        self.launches: list[Launch] = []
        self.row_bytes = 0
        as_given = (
            weights.dtype == torch.float32 and q.in_vectors() and (weights.dense if singly else weights.in_vectors())
        )
        if needs_quantizing(q.dtype, call.cache.format) or (in_vectors and format.quantized and not as_given):
            self.q = scratch.take(checks.FP8, STEP, self.heads, dim)
            self.weights = scratch.take(torch.float32, STEP, self.heads)
            self.launches = [quantizer(call, COUNT, q, weights, self.q, self.weights, format.power_of_two_queries)]
            self.row_bytes = self.heads * (dim + torch.float32.itemsize)

    def steps(self, offset: int, count: int) -> list[Step]:
        return [(launch.bind(offset=offset, count=count), launch, None) for launch in self.launches]


class Scorer(Protocol):
    """A back end's kernel, which writes a pass's scores to `out`.

    With `found`, it also writes each row's request and length there. Rows of at most `skip_up_to` keys may go unscored.
    """

    def __init__(
        self,
        inputs: Inputs,
        out: Operand,
        *,
        fill: bool = False,
        found: tuple[Operand, Operand] | None = None,
        skip_up_to: int = 0,
    ) -> None: ...

    def step(self, sizes: Sizes, offset: int, count: int, **values: int) -> Step:
        """`values` are those that the operands need."""

    def variants(self) -> Iterable[Launch]: ...
