"""Binding either back end's token scorer, top-k and the kernels between them to one signature's operands."""

from collections.abc import Iterable
from types import SimpleNamespace

import torch

from keysieve.batch.parameter import PagedBatch
from keysieve.kernels.common.passes import passes, rows_that_fit, scratch_width
from keysieve.kernels.common.token_scoring import Inputs, Scorer
from keysieve.kernels.common.token_selection import FromMatrix, skip_up_to
from keysieve.kernels.portable.candidates import block_maxima_kernel, list_candidates_kernel, to_positions_kernel
from keysieve.kernels.topk.launch import Rows, Selector
from keysieve.kernels.topk.plan import every_plan, plan_topk
from keysieve.runtime.backends import Call, Prepared
from keysieve.runtime.checks import MAX_KEYS
from keysieve.runtime.launch import Launch, Step
from keysieve.runtime.memory import Scratch
from keysieve.runtime.sizes import ceil_div, power_of_two_above
from keysieve.runtime.symbols import COUNT, OFFSET, STEP, Sizes, Value, given
from keysieve.runtime.triton_kernels import triton_launch, wide

_SCORES_AT_ONCE, _PLACES_AT_ONCE, _PROGRAMS_PER_SM = 2048, 512, 4


def maxima_bytes(capacity: int, block_size: int) -> int:
    """A row's maxima, and how many they are."""
    return 4 * scratch_width(ceil_div(capacity, block_size)) + 4


def rows_among(rows: int, count: int, block_size: int, query_bytes: int, scratch_bytes: int) -> int:
    """Each row has its candidates' scores, two lists of them, a length and a quantised query."""
    keys = count * block_size
    return rows_that_fit(rows, 4 * (scratch_width(keys) + 2 * count + 1) + query_bytes, keys, scratch_bytes)


class Nominating(FromMatrix):
    """A prepared `select_tokens` that also ranks the blocks, from the same scores."""

    def __init__(self, scorer: type[Scorer], call: Call) -> None:
        super().__init__(scorer, call, score_all=True)
        maxima = self._scratch.take(torch.float32, STEP, given("maxima_width", 4))
        ranked, chosen = self._scratch.take(torch.int32, STEP), call.copies.dense(call.candidates_out).skip(OFFSET)
        self._others, keys = chosen.shape[1] - 1, power_of_two_above(call.block_size)
        self._at_once = max(1, _SCORES_AT_ONCE // keys)
        arguments = {
            "scores": self.scores,
            "score_stride": wide(self.scores.strides[0]),
            "lengths": self.lengths,
            "maxima": maxima,
            "maxima_stride": wide(maxima.strides[0]),
            "ranked": ranked,
            "newest": chosen.permute(1).skip(self._others),
            "newest_stride": wide(chosen.strides[0]),
            "count": Value(str(chosen.shape[1])),
            "BLOCK_SIZE": call.block_size,
            "BLOCKS": self._at_once,
            "KEYS": keys,
        }
        self._maxima = triton_launch(call, "block maxima", block_maxima_kernel, (COUNT, given("splits")), arguments)
        self._ranker = Selector(call, Rows(maxima, self._others, (chosen, None, None), ranked), "nominate")

    def more_scratch(self, capacity: int) -> tuple[int, dict[str, int]]:
        size = self._call.block_size
        return maxima_bytes(capacity, size), {"maxima_width": scratch_width(ceil_div(capacity, size))}

    def more_steps(self, offset: int, count: int, widths: dict[str, int]) -> list[Step]:
        gpu, blocks = self._call.gpu, widths["maxima_width"]
        splits = max(1, min(_PROGRAMS_PER_SM * gpu.multiprocessors // count, ceil_div(blocks, self._at_once)))
        steps: list[Step] = [
            (self._maxima.bind(offset=offset, count=count, splits=splits, **widths), self._maxima, None)
        ]
        if self._others:
            steps += self._ranker.steps(plan_topk(gpu, count, blocks, self._others), offset, count, blocks, **widths)
        return steps

    def variants(self) -> Iterable[Launch]:
        widest = scratch_width(ceil_div(MAX_KEYS, self._call.block_size))
        plans = every_plan(self._call.gpu, self._others, False, widest) if self._others else ()
        return [*super().variants(), self._maxima, *self._ranker.variants(plans)]


class _Listed(PagedBatch):
    """What `list_candidates_kernel` leaves: a request for each row, and an entry of the table for each block."""

    most_rows_per_request = 1

    def capacity(self, sizes: Sizes) -> int:
        return int(self.table.shape[1] * self.entry_keys)

    def rows_per_request(self, sizes: Sizes) -> int:
        return 1


class Among(Prepared):
    """A prepared `select_tokens` with candidates. Nothing in it depends on the context's length."""

    def __init__(self, scorer: type[Scorer], call: Call) -> None:
        self._call, self._scratch, size = call, Scratch(call.device), call.block_size
        self._count, page_size = call.candidates.shape[1], call.cache.buffer.shape[1]
        self._width = scratch_width(self._count * size)
        scores, lengths = self._scratch.take(torch.float32, STEP, self._width), self._scratch.take(torch.int32, STEP)
        listed, entries = (self._scratch.take(torch.int32, STEP, self._count) for _ in range(2))
        arguments = {
            **PagedBatch(call.batch, page_size).triton_arguments(),
            "candidates": call.candidates.skip(OFFSET),
            "listed": listed,
            "entries": entries,
            "lengths": lengths,
            "COUNT": self._count,
            "WIDTH": max(2, power_of_two_above(self._count)),
            "BLOCK_SIZE": size,
            "PAGE_SIZE": page_size,
        }
        self._list = triton_launch(call, "list", list_candidates_kernel, (COUNT,), arguments, num_warps=8)

        # A scorer counts a batch's rows from the call's first, and these hold one pass.
        table, own_lengths = (one.skip(OFFSET * -1).with_rows(Value("s.rows")) for one in (entries, lengths))
        own = SimpleNamespace(page_table=table, lengths=own_lengths, query_starts=None, visible=None, compression=1)
        self._inputs = Inputs(call, self._scratch, scorer.in_vectors, _Listed(own, page_size, size))
        self._scorer = scorer(self._inputs, scores, skip_up_to=skip_up_to(call))

        outputs = (call.out.positions, call.out.slots, call.out.scores)
        out = tuple(None if one is None else call.copies.dense(one).skip(OFFSET) for one in outputs)
        rows = Rows(scores, call.k, out, lengths, table=entries.with_rows(COUNT), page_size=size)
        self._selector, self._placing = Selector(call, rows), []
        if out[0] is not None:
            arguments = {"positions": out[0], "stride": wide(out[0].strides[0]), "k": Value(str(call.k))}
            arguments |= {"listed": listed, "COUNT": self._count, "BLOCK_SIZE": size, "WIDTH": _PLACES_AT_ONCE}
            grid = (COUNT, ceil_div(call.k, _PLACES_AT_ONCE))
            self._placing.append(triton_launch(call, "place", to_positions_kernel, grid, arguments))

    def plan(self, sizes: Sizes) -> list[Step]:
        call, keys = self._call, self._count * self._call.block_size
        step = rows_among(sizes.rows, self._count, call.block_size, self._inputs.row_bytes, call.scratch_bytes)
        steps = self._scratch.steps(step=step)
        for offset, count in passes(sizes.rows, step):
            steps.append((self._list.bind(offset=offset, count=count), self._list, None))
            steps += self._inputs.steps(offset, count)
            steps.append(self._scorer.step(sizes, offset, count))
            steps += self._selector.steps(plan_topk(call.gpu, count, keys, call.k), offset, count, keys)
            steps += [(launch.bind(offset=offset, count=count), launch, None) for launch in self._placing]
        return steps

    def variants(self) -> Iterable[Launch]:
        selecting = self._selector.variants(every_plan(self._call.gpu, self._call.k, False, self._width))
        return [self._list, *self._inputs.launches, *self._scorer.variants(), *selecting, *self._placing]


def declines_split_blocks(call: Call) -> str | None:
    """For `Among`."""
    page_size = call.cache.buffer.shape[1]
    return (
        f"it takes pages of whole blocks, and the cache's hold {page_size} keys"
        if page_size % call.block_size
        else None
    )
