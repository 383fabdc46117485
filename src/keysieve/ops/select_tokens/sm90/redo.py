"""redo.cu's parameters, and binding it to one signature's operands."""

import functools

from keysieve.ops.select_tokens.sm90.plan import REDOING
from keysieve.ops.token_scores.inputs import Inputs
from keysieve.ops.token_scores.sm90 import launch as scorer
from keysieve.ops.token_scores.sm90.plan import Tiling
from keysieve.ops.topk.cuda import launch as selector
from keysieve.runtime import params
from keysieve.runtime.checks import MAX_K
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch
from keysieve.runtime.symbols import given

PARAMS = params.Struct(
    "REDO",
    score=scorer.PARAMS.as_field("scorer::Params"),
    select=selector.PARAMS.as_field("selector::Params"),  # its `lengths` are 0 for the rows that need nothing
)


@functools.cache
def redo_kernel(heads: int, scoring: scorer.Variant, selecting: selector.TopkVariant) -> CudaKernel:
    tiling = Tiling(heads, 1, False)
    defines = {
        **PARAMS.defines,
        **scorer.score_defines(tiling, scoring),
        **selector.topk_defines(REDOING, selecting, "redo", tiling.shared_bytes),
    }
    program = Program.of("ops/select_tokens/sm90/redo.cu", "keysieve_redo", defines)
    shared_bytes = tiling.shared_bytes + REDOING.shared_bytes(MAX_K)
    return CudaKernel(program, REDOING.threads, shared_bytes, REDOING.cluster, pdl=True)


def redo_launch(inputs: Inputs, rows: selector.Rows) -> Launch:
    """Selects for the rows whose `lengths` are not 0; they must exceed a top-k tile.

    The scores are `given("redone")` lines of scratch, each of which gets a cluster.
    """
    kernel = redo_kernel(inputs.heads, scorer.Variant.of("redo", inputs), rows.variant)
    slots = PARAMS.slots({"score": scorer.score_fields(inputs, rows.scores), "select": rows.fields(hinted=False)})
    return Launch(inputs.call, "redo", kernel, slots, [given("redone") * REDOING.cluster])
