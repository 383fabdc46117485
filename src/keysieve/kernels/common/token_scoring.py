"""What a token scorer takes and offers, and `index_scores` on any of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch

from keysieve import formats
from keysieve.batch.parameter import PagedBatch
from keysieve.kernels.portable.quantize_queries import quantizer
from keysieve.runtime import checks
from keysieve.runtime.backends import Call, Prepared
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.symbols import COUNT, OFFSET, STEP, Int, Operand, Sizes

_WEIGHTS_IN_A_VECTOR = 4
Found = tuple[Operand | None, Operand | None]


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


class Scorer(ABC):
    """A back end's kernel, which writes a pass's scores to `out`.

    With `found`, it also writes each row's request and length there. Rows of at most `skip_up_to` keys may go unscored.
    """

    in_vectors = False  # for `Inputs`; it then also takes only an `out` that is dense along its last axis

    def __init__(
        self, inputs: Inputs, out: Operand | None, fill: bool = False, found: Found = (None, None), skip_up_to: Int = 0
    ) -> None:
        self._inputs, self._out, self._fill, self._found, self._skip_up_to = inputs, out, fill, found, skip_up_to

    @abstractmethod
    def step(self, sizes: Sizes, offset: int, count: int, **values: int) -> Step:
        """`values` are those that the operands need."""

    @abstractmethod
    def variants(self) -> Iterable[Launch]: ...


class ScoreTokens(Prepared):
    def __init__(self, scorer: type[Scorer], call: Call) -> None:
        self._scratch = Scratch(call.device)
        self._inputs = Inputs(call, self._scratch, scorer.in_vectors)
        self._scorer = scorer(
            self._inputs, call.copies.dense(call.out) if scorer.in_vectors else call.out, fill=call.fill
        )

    def plan(self, sizes: Sizes) -> Sequence[Step]:
        rows = sizes.rows
        if not sizes.width:
            return ()
        return [*self._scratch.steps(step=rows), *self._inputs.steps(0, rows), self._scorer.step(sizes, 0, rows)]

    def variants(self) -> Iterable[Launch]:
        return [*self._inputs.launches, *self._scorer.variants()]
