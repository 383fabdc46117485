"""`topk`: checks, allocation and the choice between the kernel and the reference."""

from torch import Tensor

from keysieve import checks, reference
from keysieve.results import Selection
from keysieve.runtime import device as devices
from keysieve.runtime.ops import operator
from keysieve.selection.hints import HintBuffer
from keysieve.selection.launch import TopkCall
from keysieve.selection.outputs import check_separate, prepare
from keysieve.selection.plan import plan_topk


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
        requests: [rows], each row's line of `page_table`; by default its own index.
        hint: [rows or requests, k], an earlier selection's positions. It may change the time, never the result,
            and may be the buffer that `out` writes.
        hint_shift: added to the hint; an int, or one for each row.
        return_scores: also return the selected scores.
        out: buffers to write. Exactly those given are written.
    """
    checks.tensor("scores", scores, ("rows", "width"), checks.FLOATS)
    (rows, width), device = scores.shape, scores.device
    checks.integer("scores' width", width, 0, checks.MAX_KEYS)
    checks.optional_tensor("lengths", lengths, (rows,), checks.INTEGERS, device)
    checks.optional_tensor("starts", starts, (rows,), checks.INTEGERS, device)
    checks.optional_tensor("requests", requests, (rows,), checks.INTEGERS, device)
    checks.optional_tensor("page_table", page_table, ("requests", "pages"), checks.INTEGERS, device)
    checks.integer("page_size", page_size, 1, checks.MAX_SLOTS - 1)
    lines = None if page_table is None else page_table.shape[0]
    if lines is not None and requests is None and lines < rows:
        raise ValueError(f"page_table has {lines} lines for {rows} rows; it takes one for each, or `requests`")
    prepared = prepare(
        rows, k, scores.dtype, device,
        requests=lines, hint=hint, hint_shift=hint_shift, return_scores=return_scores, out=out,
    )  # fmt: skip
    select_rows(scores, k, lengths, starts, page_table, page_size, requests, *prepared)
    return prepared.selection


@operator(writes=("positions", "slots", "chosen"))
def select_rows(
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
    positions: Tensor | None,
    slots: Tensor | None,
    chosen: Tensor | None,
) -> None:
    out = Selection(positions, slots, chosen)
    inputs = {"scores": scores, "lengths": lengths, "starts": starts, "page_table": page_table, "requests": requests}
    check_separate(out, inputs)
    rows, width = scores.shape
    if not rows or not k:
        return
    gpu = devices.gpu_of(scores.device)
    if gpu is None:
        result = reference.topk(
            scores, k, lengths=lengths, starts=starts, page_table=page_table, page_size=page_size, requests=requests
        )
        for buffer, values in zip(out, result, strict=True):
            if buffer is not None and values is not None:
                buffer.copy_(values)
        return
    capacity = width if page_table is None else min(width, page_table.shape[1] * page_size)
    TopkCall(
        plan_topk(gpu, rows, capacity, k, hint is not None), scores, k, out,
        lengths=lengths, starts=starts, page_table=page_table, page_size=page_size, requests=requests,
        hint=hint, hint_shift=hint_shift if hint_shifts is None else hint_shifts,
    ).run()  # fmt: skip
