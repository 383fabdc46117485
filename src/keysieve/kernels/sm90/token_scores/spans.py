"""Binding Hopper's token scorer to spans."""

import functools
from collections.abc import Iterable

import torch

from keysieve.kernels.sm90.token_scores.launch import NEEDS, PARAMS, Variant, score_kernel
from keysieve.kernels.sm90.token_scores.plan import DIM, HEADS, KEYS, Tiling, plan_hopper, tiling_for
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call, Prepared
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.symbols import Sizes, given


def declines(call: Call) -> str | None:
    _, heads, dim = call.q.shape
    if heads not in HEADS or dim != DIM:
        return f"it takes {' or '.join(map(str, HEADS))} heads of {DIM} dims, and q has {heads} of {dim}"
    if not (call.keys.is_contiguous and call.keys.in_vectors()):
        return "it takes contiguous keys that start on a multiple of 16 bytes"
    return None


class HopperSpans(Prepared):
    def __init__(self, call: Call) -> None:
        (rows, width), keys, copies = call.out.shape, call.keys.shape[0], call.copies
        fields = {
            "map": params.tensor_map(call.device, call.keys.address, 1, keys * DIM, keys, DIM, KEYS),
            "q": copies.in_vectors(call.q),
            "weights": copies.in_vectors(call.weights, torch.float32),
            "out": copies.contiguous(call.out),
            "batch": {"visible": call.ends, "requests": 1, "rows_each": rows, "capacity": keys},
            "count": rows,
            "fill": call.fill,
            "span_starts": call.starts,
            "span_scales": copies.dense(call.scales),
            "from_start": call.from_start,
            "width": width,
        }
        self._call, self._slots, self._launch = call, PARAMS.slots(fields), functools.cache(self._bind)

    def _bind(self, tiling: Tiling) -> Launch:
        call = self._call
        variant = Variant("spans", KEYS, integer=params.integer_type(call.starts, call.ends))
        return Launch(call, "score", score_kernel(tiling, variant), self._slots, [given("ctas")])

    def plan(self, sizes: Sizes) -> list[Step]:
        plan = plan_hopper(self._call.gpu, sizes.rows, sizes.rows, sizes.keys, self._call.q.shape[1])
        launch = self._launch(plan.tiling)
        return [(launch.bind(ctas=plan.ctas), launch, plan)]

    def variants(self) -> Iterable[Launch]:
        return {self._launch(tiling_for(rows, self._call.q.shape[1])) for rows in range(1, KEYS)}


BACKEND = Backend("sm90", HopperSpans, declines, NEEDS)
