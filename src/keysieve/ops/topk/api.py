"""`topk`."""

from typing import Any

from torch import Tensor

from keysieve.kernels.topk import launch as kernel
from keysieve.ops.autograd.refusal import refuse, wanted
from keysieve.ops.topk import outputs
from keysieve.ops.topk import reference as definition
from keysieve.ops.topk.hints import HintBuffer
from keysieve.results import Selection
from keysieve.runtime import checks
from keysieve.runtime.backends import Call, reference
from keysieve.runtime.explain import explainable
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Option
from keysieve.runtime.symbols import Sizes

AXES = ("rows", "width")


@explainable
def topk(
    scores: Tensor,
    k: int,
    *,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int = 1,
    requests: Tensor | None = None,
    hint: Tensor | HintBuffer | None = None,
    hint_shift: int | Tensor = 0,
    return_scores: bool = False,
    out: Selection | None = None,
) -> Selection:
    """Selects the k best of `scores[i, starts[i] : starts[i] + lengths[i]]` for each row i, exactly.

    Ties go to the lowest position, NaN ranks as -inf, and positions come out ascending, then -1.

    Args:
        scores: fp32, bf16 or fp16 [rows, width].
        k: up to 4,096.
        lengths: [rows]; by default, to the end of the row. Clamped to the row, and to the table's capacity.
        starts: [rows]; by default 0. Positions count from it.
        page_table: [requests, pages]. With it the result has slots.
        page_size: the keys in a page.
        requests: [rows], an index into `page_table` for each row; by default its own.
        hint: [rows or requests, k], an earlier selection's positions. It may change the time, never the result,
            and may be the buffer that `out` writes.
        hint_shift: added to the hint; an int, or one for each row.
        return_scores: also return the selected scores.
        out: buffers to write. Exactly those given are written.
    """
    paged = page_table is not None
    hint, shifts, shift, out = outputs.complete(
        "scores", scores, AXES, None, k, paged, hint, hint_shift, return_scores, out
    )
    TOPK.run(scores, k, lengths, starts, page_table, page_size, requests, hint, shifts, shift, out)
    if out.scores is not None and wanted(scores):
        return Selection(out.positions, out.slots, *refuse("topk", {"scores": scores}, out.scores))
    return out


def _check(args: Arguments) -> None:
    checks.tensor("scores", args.scores, AXES, checks.FLOATS)
    rows, device = args.scores.shape[0], args.scores.device
    for name in ("lengths", "starts", "requests"):
        checks.optional_tensor(name, getattr(args, name), (rows,), checks.INTEGERS, device)
    checks.optional_tensor("page_table", args.page_table, ("requests", "pages"), checks.INTEGERS, device)
    checks.integer("page_size", args.page_size, 1, limit=checks.MAX_SLOTS - 1)
    outputs.check(args, args.scores, args.scores.dtype)
    if args.out.slots is not None and args.page_table is None:
        raise ValueError("out.slots is given without a page_table; slots take one")


def _check_sizes(call: Call, sizes: Sizes) -> None:
    rows, count = sizes.rows, None if call.page_table is None else sizes.requests
    if sizes.width > checks.MAX_KEYS:
        checks.integer("scores' width", sizes.width, 0, limit=checks.MAX_KEYS)
    if count is not None and call.requests is None and count < rows:
        raise ValueError(f"page_table has {count} rows; it takes one for each of the {rows} rows, or `requests`")
    if call.hint is not None:
        outputs.check_hint_rows(sizes.hint_rows, rows, count)


def _by_reference(args: Arguments) -> None:
    options = {name: getattr(args, name) for name in ("lengths", "starts", "page_table", "page_size", "requests")}
    result, offsets = definition.topk(args.scores, args.k, **options), getattr(args, "offsets", None)
    if offsets is not None and result.positions is not None:
        result.positions.add_(offsets[:, None] * (result.positions >= 0))
    outputs.copy_into(args.out, result)


_PARAMETERS = {
    "scores": Array("rows width"),
    "k": Option(int),
    "lengths": Array("rows", optional=True),
    "starts": Array("rows", optional=True),
    "page_table": Array("requests columns", optional=True),
    "page_size": Option(int),
    "requests": Array("rows", optional=True),
    **outputs.PARAMETERS,
}
_BACKENDS = [*kernel.BACKENDS, reference(_by_reference)]

TOPK = Operation("topk", _PARAMETERS, _check, _BACKENDS, _check_sizes)
# For the adapters, which check the int32 `offsets` that it adds to each row's positions. Unless `release_early`, the
# stream's next kernel starts only once this has selected.
_PEERS: dict[str, Any] = {"offsets": Array("rows", optional=True), "release_early": Option(bool)}
PEERS_TOPK = Operation("peers_topk", _PARAMETERS | _PEERS, _check, _BACKENDS, _check_sizes)
