"""fallback.cu's parameters, and binding it to one signature's operands."""

import functools

from keysieve.kernels.common.token_scoring import Inputs
from keysieve.kernels.sm90.fused_select.plan import FALLBACK
from keysieve.kernels.sm90.token_scores import launch as scorer
from keysieve.kernels.sm90.token_scores.plan import Keys, tiling_for
from keysieve.kernels.topk import launch as selector
from keysieve.runtime import params
from keysieve.runtime.checks import MAX_K
from keysieve.runtime.compiler import CudaKernel, Program
from keysieve.runtime.launch import Launch
from keysieve.runtime.symbols import given

PARAMS = params.Struct(
    "FALLBACK_PARAMS",
    score=scorer.PARAMS.as_field("scorer::Params"),
    select=selector.PARAMS.as_field("selector::Params"),  # its `lengths` are 0 for the rows that need nothing
)


@functools.cache
def fallback_kernel(heads: int, keys: Keys, scoring: scorer.Variant, selecting: selector.TopkVariant) -> CudaKernel:
    tiling = tiling_for(1, heads, keys=keys)._replace(filters=True)
    defines = {
        **PARAMS.defines,
        **scorer.score_defines(tiling, scoring),
        **selector.topk_defines(FALLBACK, selecting, "fallback", tiling.shared_bytes),
    }
    program = Program.of("kernels/sm90/fused_select/fallback.cu", "keysieve_select_fallback", defines)
    shared_bytes = tiling.shared_bytes + FALLBACK.shared_bytes(MAX_K)
    return CudaKernel(program, FALLBACK.threads, shared_bytes, FALLBACK.cluster, pdl=True)


def fallback_launch(inputs: Inputs, rows: selector.Rows) -> Launch:
    """Selects for the rows whose `lengths` are not 0; they must exceed a top-k tile.

    The scores are `given("fallback_rows")` rows of scratch, each of which gets a cluster.
    """
    keys, scoring = scorer.keys_of(inputs.call), scorer.Variant.of("fallback", inputs)
    kernel = fallback_kernel(inputs.heads, keys, scoring, rows.variant)
    slots = PARAMS.slots({"score": scorer.score_fields(inputs, rows.scores), "select": rows.fields(hinted=False)})
    return Launch(inputs.call, "fallback", kernel, slots, [given("fallback_rows") * FALLBACK.cluster])
