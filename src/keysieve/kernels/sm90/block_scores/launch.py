"""kernel.cu's parameters, and binding it to one signature's operands."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from keysieve.batch.parameter import PagedBatch
from keysieve.kernels.common.block_scoring import Forcing, Scorer
from keysieve.kernels.sm90.block_scores import plan as plans
from keysieve.kernels.sm90.block_scores.plan import BLOCK_SIZE, DIM, Tiling, tiling_for
from keysieve.kernels.sm90.token_scores import launch as tokens
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call, Prepared
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.gpu import HOPPER_SHARED_BYTES, Needs
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.params import WORD
from keysieve.runtime.symbols import COUNT, OFFSET, Operand, Sizes, given

_FORMATS = ("e4m3", "bf16", "fp16")

PARAMS = params.Struct(
    "BLOCKS",
    score=tokens.PARAMS.as_field("Params"),
    lengths=params.pointer("int"),  # these five are a `Forcing`'s. Without one, unseen blocks are filled with -inf.
    chosen=params.matrix("int"),
    forced=WORD,
    local=WORD,
    k=WORD,
)


def declines(call: Call) -> str | None:
    """It depends on nothing of the batch, so a row always gets the same kernel."""
    buffer, (_, heads, dim) = call.cache.buffer, call.q.shape
    if call.cache.format not in _FORMATS or call.q.dtype != buffer.dtype:
        return f"it takes queries and keys that are both {' or both '.join(_FORMATS)}"
    if (call.reduce, call.block_size, dim) != ("max", BLOCK_SIZE, DIM) or heads > plans.MOST_HEADS:
        return f"it takes the maxima of blocks of {BLOCK_SIZE}, for at most {plans.MOST_HEADS} heads of {DIM} dims"
    if buffer.shape[1] % BLOCK_SIZE:
        return f"it takes pages of whole blocks, and the cache's hold {buffer.shape[1]} keys"
    return tokens.declines_pages(call)


@functools.cache
def block_score_kernel(tiling: Tiling, variant: tokens.Variant) -> CudaKernel:
    defines = tokens.shared_defines(variant, tiling, tiling.key_bytes, BLOCK_SIZE) | PARAMS.defines
    program = Program.of("kernels/sm90/block_scores/kernel.cu", "keysieve_block_score", defines)
    return CudaKernel(program, tiling.threads, tiling.shared_bytes, pdl=True)


class HopperScorer:
    """A `Scorer`, for an `out` that is dense along its last axis."""

    def __init__(self, call: Call, out: Operand, forcing: Forcing | None = None) -> None:
        buffer = call.cache.buffer
        self._call, self._key_bytes = call, DIM * buffer.dtype.itemsize
        self.batch = PagedBatch(call.batch, buffer.shape[1])
        score: dict[str, Any] = {
            "map": tokens.map_of(call, self._key_bytes, BLOCK_SIZE),
            "q": call.copies.in_vectors(call.q).skip(OFFSET),
            "out": out,
            "batch": self.batch.cuda_fields(),
            "pages": buffer.shape[0],
            "offset": OFFSET,
            "count": COUNT,
            "scale": call.scale * call.cache.scale,
            **{name: given(name) for name in tokens.PER_STEP},
        }
        fields: dict[str, Any] = {"score": score}
        if forcing is not None:
            fields |= {"lengths": forcing.lengths, "chosen": forcing.chosen}
            fields |= {"forced": forcing.first, "local": forcing.local, "k": call.k}
        self._slots, self._launch = PARAMS.slots(fields), functools.cache(self._bind)

    def _bind(self, tiling: Tiling) -> Launch:
        batch, even_rows = self.batch, self.batch.even and not tiling.shared_tiles
        integer = params.integer_type(*batch.operands)
        variant = tokens.Variant("all", batch.page_size, batch.compression, integer, even_rows, self._call.cache.format)
        return Launch(self._call, "score", block_score_kernel(tiling, variant), self._slots, [given("ctas")])

    def step(self, sizes: Sizes, offset: int, count: int, **values: int) -> Step:
        call, batch = self._call, self.batch
        each, keys = min(batch.rows_per_request(sizes), sizes.rows), batch.capacity(sizes)
        tiling = tiling_for(each, call.q.shape[1], self._key_bytes)
        plan, launch = plans.plan_hopper(call.gpu, tiling, count, each, keys, call.num_splits), self._launch(tiling)
        values |= tokens.requests_of(batch, sizes, offset, count)
        values |= {"release_early": count == 1}
        return launch.bind(ctas=plan.ctas, offset=offset, count=count, **values), launch, plan

    def variants(self) -> Iterable[Launch]:
        return {self._launch(tiling_for(each, self._call.q.shape[1], self._key_bytes)) for each in (1, 65)}


def backend(prepare: Callable[[type[Scorer], Call], Prepared]) -> Backend:
    needs = Needs(("WGMMA", "TMA", "PDL", "FP8"), HOPPER_SHARED_BYTES)
    return Backend("sm90", functools.partial(prepare, HopperScorer), declines, needs)
