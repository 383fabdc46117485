"""Dealing a batch's rows into tiles on the device."""

import itertools

import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

import keysieve as ks
from keysieve import reference
from keysieve.batch.device import count_tiles, find_tile
from tests.helpers import ints

CAPACITY = 50


@triton.jit(do_not_specialize=["offset", "count", "rows"])
def dump_tiles(out, batch, offset, count, rows, capacity, WIDTH: tl.constexpr, COMPRESSION: tl.constexpr):
    request, row, member, real, seen = find_tile(
        tl.program_id(0), offset, count, rows, batch, capacity, WIDTH, 16, COMPRESSION
    )
    out += (tl.program_id(0) * 16 + tl.arange(0, 16)) * 4
    tl.store(out, row, real)
    tl.store(out + 1, member, real)
    tl.store(out + 2, tl.where(seen > 0, request, 0), real)
    tl.store(out + 3, seen)


def lines_of(batch, offset, count, rows, width):
    tiles = count_tiles(batch.query_starts is not None, batch.requests, offset, count, rows, width, 16)
    out = torch.full((tiles * 16, 4), -1)
    fields = (batch.requests, batch.lengths, 1, batch.query_starts, 1, batch.visible, 1)
    dump_tiles[(tiles,)](out, fields, offset, count, rows, CAPACITY, width, batch.compression)
    assert not out[out[:, 0] < 0, 3].any()
    return out[out[:, 0] >= 0].tolist()


def check(batch, offset, count, rows, width):
    owners = reference.rows_of(batch, rows, 1)
    assert lines_of(batch, offset, count, rows, width) == [
        [row, member, owners[row][0] if owners[row][1] else 0, owners[row][1]]
        for row, member in itertools.product(range(offset, offset + count), range(width))
    ]


@settings(max_examples=60)
@given(data=st.data(), width=st.sampled_from([1, 3, 16, 20]), kind=st.sampled_from(["even", "ragged", "visible"]))
def test_each_line_of_any_run_of_rows_is_dealt_once(kernels, data, width, kind):
    requests = data.draw(st.integers(1 if kind == "even" else 0, 4))
    rows = requests * data.draw(st.integers(1, 9)) if kind == "even" else data.draw(st.integers(1, 20))

    def numbers(count, most):
        return data.draw(st.lists(st.integers(-2, most), min_size=count, max_size=count))

    starts = None if kind == "even" else ints(*sorted(numbers(requests + 1, rows + 2)))
    visible = ints(*numbers(rows, 60)) if kind == "visible" else None
    table = torch.zeros(requests, CAPACITY, dtype=torch.int32)
    batch = ks.Batch(table, ints(*numbers(requests, 110)), starts, compression=1 + width % 2, visible=visible)
    offset = data.draw(st.integers(0, rows - 1))
    check(batch, offset, data.draw(st.integers(1, rows - offset)), rows, width)


def test_more_requests_than_one_search_step_holds(kernels):
    starts = torch.randint(3, (131,)).cumsum(0)
    rows = int(starts[-1]) + 2
    check(ks.Batch(torch.zeros(130, CAPACITY).int(), torch.randint(50, (130,)), starts), 0, rows, rows, 3)


def test_starts_that_do_not_ascend_name_only_rows_and_requests_that_exist(kernels):
    batch = ks.Batch(torch.zeros(4, CAPACITY).int(), ints(9, 9, 9, 9), ints(7, -(2**31), 2**31 - 1, 3, 5))
    for width in (3, 16):
        for row, member, request, seen in lines_of(batch, 2, 6, 9, width):
            assert 2 <= row < 8
            assert 0 <= member < width
            assert 0 <= request < 4
            assert 0 <= seen <= CAPACITY
