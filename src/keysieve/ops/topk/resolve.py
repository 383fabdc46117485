"""`topk`'s parameters, checks and back ends."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from keysieve.ops.topk import outputs
from keysieve.ops.topk import reference as definition
from keysieve.ops.topk.cuda import plan as plans
from keysieve.ops.topk.cuda.launch import Rows, Selector
from keysieve.results import Selection
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, reference
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Array, Option
from keysieve.runtime.symbols import Sizes

AXES = ("rows", "width")


def _check(
    scores: Tensor,
    k: int,
    lengths: Tensor | None,
    starts: Tensor | None,
    page_table: Tensor | None,
    page_size: int,
    requests: Tensor | None,
    hint: Tensor | None,
    hint_shifts: Tensor | None,
    hint_shift: int,
    out: Selection,
    *_: object,
) -> None:
    checks.tensor("scores", scores, AXES, checks.FLOATS)
    rows, device = scores.shape[0], scores.device
    for name, values in (("lengths", lengths), ("starts", starts), ("requests", requests)):
        checks.optional_tensor(name, values, (rows,), checks.INTEGERS, device)
    checks.optional_tensor("page_table", page_table, ("requests", "pages"), checks.INTEGERS, device)
    checks.integer("page_size", page_size, 1, limit=checks.MAX_SLOTS - 1)
    outputs.check(rows, k, scores.dtype, device, hint, hint_shifts, hint_shift, out)
    if out.slots is not None and page_table is None:
        raise ValueError("out.slots is given without a page_table; slots take one")


def _check_sizes(call: Call, sizes: Sizes) -> None:
    rows, lines = sizes.rows, None if call.page_table is None else sizes.lines
    if sizes.width > checks.MAX_KEYS:
        checks.integer("scores' width", sizes.width, 0, limit=checks.MAX_KEYS)
    if lines is not None and call.requests is None and lines < rows:
        raise ValueError(f"page_table has {lines} lines for {rows} rows; it takes one for each, or `requests`")
    if call.hint is not None:
        outputs.check_hint_lines(sizes.hint_lines, rows, lines)


class _Kernel:
    def __init__(self, call: Call) -> None:
        per_row = {"lengths": call.lengths, "starts": call.starts, "requests": call.requests}
        per_row["offsets"] = getattr(call, "offsets", None)
        per_row["release_when_selected"] = not getattr(call, "release_early", True)
        rows = Rows.of(call, call.copies.dense(call.scores), call.page_table, page_size=call.page_size, **per_row)
        self._call, self._selector = call, Selector(call, rows)

    def plan(self, sizes: Sizes) -> Sequence[Step]:
        call, rows, capacity = self._call, sizes.rows, sizes.width
        if call.page_table is not None:
            capacity = min(capacity, sizes.columns * call.page_size if sizes.lines else 0)
        plan = plans.plan_topk(call.gpu, rows, capacity, call.k, call.hint is not None)
        if plan.outliers is None and self._selector.rows.release_when_selected:  # the outliers' kernel never does
            plan = plan._replace(release_early=False)
        hints = self._selector.hint_values(sizes.hint_lines, rows, 0, rows)
        return self._selector.steps(plan, 0, rows, capacity, **hints)

    def variants(self) -> Iterable[Launch]:
        return self._selector.variants(plans.every_plan(self._call.gpu, self._call.k, self._call.hint is not None))


def _by_reference(
    scores: Tensor,
    k: int,
    lengths: Tensor | None,
    starts: Tensor | None,
    page_table: Tensor | None,
    page_size: int,
    requests: Tensor | None,
    hint: Tensor | None,
    hint_shifts: Tensor | None,
    hint_shift: int,
    out: Selection,
    offsets: Tensor | None = None,
    release_early: bool = True,
) -> None:
    result = definition.topk(
        scores, k, lengths=lengths, starts=starts, page_table=page_table, page_size=page_size, requests=requests
    )
    if offsets is not None and result.positions is not None:
        result.positions.add_(offsets[:, None] * (result.positions >= 0))
    outputs.copy_into(out, result)


_PARAMETERS = {
    "scores": Array("rows width"),
    "k": Option(int),
    "lengths": Array("rows", optional=True),
    "starts": Array("rows", optional=True),
    "page_table": Array("lines columns", optional=True),
    "page_size": Option(int),
    "requests": Array("rows", optional=True),
    **outputs.PARAMETERS,
}
_BACKENDS = [Backend("sm90", "hopper", _Kernel), Backend("portable", "gpu", _Kernel), reference(_by_reference)]

TOPK = Operation("topk", _PARAMETERS, _check, _BACKENDS, _check_sizes)
# For the adapters, which check the int32 `offsets` that it adds to each row's positions. Unless `release_early`, the
# stream's next kernel starts only once this has selected.
_PEERS: dict[str, Any] = {"offsets": Array("rows", optional=True), "release_early": Option(bool)}
PEERS_TOPK = Operation("peers_topk", _PARAMETERS | _PEERS, _check, _BACKENDS, _check_sizes)
