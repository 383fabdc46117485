"""Binding the portable token scorer to spans."""

from collections.abc import Iterable

from keysieve.kernels.portable.token_scores.launch import Kernel, Variant
from keysieve.runtime import params
from keysieve.runtime.backends import Backend, Call, Prepared
from keysieve.runtime.checks import MAX_SLOTS
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.symbols import Sizes


class PortableSpans(Prepared):
    def __init__(self, call: Call) -> None:
        (rows, width), keys = call.out.shape, call.keys.shape[0]
        fields = {
            "q": call.q,
            "weights": call.weights,
            "out": call.out,
            "keys": call.keys.permute(None, 0, 1),
            "span_scales": call.scales,
            "batch": {"visible": call.ends, "requests": 1, "rows_each": rows, "capacity": keys},
            "span_starts": call.starts,
            "from_start": call.from_start,
            "width": width,
            "pages": 1,
            "fill": call.fill,
        }
        self._kernel = Kernel(call, Variant("scaled", params.integer_type(call.starts, call.ends), spans=True), fields)

    def plan(self, sizes: Sizes) -> list[Step]:
        return [self._kernel.step(sizes.rows, sizes.rows, sizes.keys)]

    def variants(self) -> Iterable[Launch]:
        return self._kernel.variants(MAX_SLOTS)


BACKEND = Backend("portable", PortableSpans)
