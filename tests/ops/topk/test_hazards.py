"""Faults that users of other top-k kernels have met."""

import math

import pytest
import torch

import keysieve as ks
from tests.helpers import captured, checked_topk, ints, poisoned_selection, ramp, shuffled_table


def span(first, last):
    return list(range(first, last + 1))


def select(row, k, **arguments):
    return checked_topk(row[None], k, **arguments)[0].tolist()


@pytest.mark.parametrize("count", [20000, 1 << 20])
def test_a_crowded_bin_overflows_nothing(device, count):
    row = 1 + ramp(count) * 2**-23
    assert select(row, 2048) == span(count - 2048, count - 1)
    order = torch.randperm(count)
    assert sorted(order[select(row[order], 2048)].tolist()) == span(count - 2048, count - 1)


def test_many_ties_fill_every_entry(device):
    assert select(torch.cat([torch.full((500,), 2.0), torch.ones(3596)]), 2048) == span(0, 2047)


def test_ties_break_the_same_way_every_run(device):
    for _ in range(100 if device.startswith("cuda") else 2):
        assert select(torch.ones(65536), 2048) == span(0, 2047)


@pytest.mark.parametrize("count", [4096, 40000])
def test_nan_ranks_as_minus_infinity(device, count):
    row = torch.full((count,), math.nan)
    row[[3000, 4000]] = 1.0
    assert select(row, 512) == [*span(0, 509), 3000, 4000]
    row[1::2] = -math.inf
    assert select(row, 512) == [*span(0, 509), 3000, 4000]


@pytest.mark.parametrize("count", [4096, 40000])
def test_signed_zeros_tie(device, count):
    row = torch.zeros(count)
    row[::2], row[-1] = -0.0, 1e-45
    assert select(row, 101) == [*span(0, 99), count - 1]


def test_an_infinite_or_huge_range_keeps_its_order(device):
    row = ramp(32768)
    row[5] = math.inf
    assert select(row, 1024) == [5, *span(31745, 32767)]
    normal = torch.randn(32768)
    for factor in (1e20, 1e-20, 5e37, 1e-41):
        select(normal * factor, 1024)
    assert select(torch.full((32768,), math.inf), 1024) == span(0, 1023)


def test_rows_that_a_sample_could_misjudge(device):
    count = 150_000
    assert select(ramp(count), 2048) == span(count - 2048, count - 1)
    assert select(-ramp(count), 2048) == span(0, 2047)
    strided = torch.randn(count)
    strided[7 : 64 * 2048 : 64] += 100
    assert select(strided, 2048) == list(range(7, 64 * 2048, 64))
    select(torch.randint(200, (count,)).float(), 2048)


@pytest.mark.parametrize("kind", ["zeros", "padding", "repeated", "out of range", "worst"])
def test_a_bad_hint_changes_nothing(device, kind):
    hint = {
        "zeros": torch.zeros(512),
        "padding": -torch.ones(512),
        "repeated": torch.tensor([131071, 131070]).repeat(256),
        "out of range": torch.tensor([2**31 - 1, -(2**31), 131072, -2]).repeat(128),
        "worst": torch.arange(512),
    }[kind].int()
    rows = 200 if device.startswith("cuda") else 1  # enough for a plan that reads hints
    positions = checked_topk(ramp(131072).expand(rows, -1), 512, hint=hint.expand(rows, -1))
    assert positions[-1].tolist() == span(130560, 131071)


def test_positions_and_slots_come_from_one_selection(device):
    table = torch.arange(127, -1, -1, dtype=torch.int32)[None]
    positions, slots, _ = ks.topk(ramp(8192)[None], 1024, page_table=table, page_size=64)
    assert positions[0].tolist() == span(7168, 8191)
    assert slots[0].tolist() == [(127 - p // 64) * 64 + p % 64 for p in span(7168, 8191)]


def test_nothing_is_decided_at_graph_capture(gpu):
    width = 1 << 20
    scores, lengths, out = torch.full((1, width), math.nan), ints(1), poisoned_selection(1, 512, slots=False)
    graph, _ = captured(lambda: ks.topk(scores, 512, lengths=lengths, out=out))
    rising, first = ramp(width), torch.arange(512)
    cases = [(rising, width, first + width - 512), (-rising, width, first), (rising, 0, torch.full((512,), -1))]
    wrong = torch.zeros((), dtype=torch.int64)
    for _ in range(1000):
        for row, length, wanted in cases:
            scores[0] = row
            lengths.fill_(length)
            out.positions.fill_(-77)
            graph.replay()
            wrong += (out.positions[0] != wanted).sum()
    assert wrong == 0


def test_no_block_waits_for_one_that_is_not_resident(gpu):
    scores, matrix = torch.randn(32, 262144), torch.randn(8192, 8192, dtype=torch.bfloat16)
    wanted = checked_topk(scores, 2048, page_table=None)
    other, results = torch.cuda.Stream(), []
    torch.cuda.synchronize()
    for _ in range(10):
        with torch.cuda.stream(other):
            results.append(ks.topk(scores, 2048).positions)
            matrix @ matrix
        results += [ks.topk(scores, 2048).positions for _ in range(5)]
    torch.cuda.synchronize()
    assert all(torch.equal(result, wanted) for result in results)


def test_nothing_past_the_live_length_is_selected(device):
    scores = torch.full((8, 131072), math.inf)
    scores[:, :4096] = ramp(4096)
    lengths = torch.full((8,), 4096, dtype=torch.int32)
    for pages in (64, 2048):
        positions = checked_topk(scores, 512, lengths=lengths, page_table=shuffled_table(8, pages), page_size=64)
        assert positions.tolist() == [span(3584, 4095)] * 8


def test_no_work_at_all(device):
    assert (checked_topk(torch.randn(32, 4096), 512, lengths=torch.zeros(32, dtype=torch.int32)) == -1).all()
    assert checked_topk(torch.randn(0, 4096), 512).shape == (0, 512)
    assert checked_topk(torch.randn(3, 4096), 0).shape == (3, 0)
    assert (checked_topk(torch.randn(3, 0), 5) == -1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [4099, 20003])
def test_alignment_is_not_assumed(device, dtype, width):
    view = torch.randn(3 * width + 1).to(dtype)[1:].view(3, width)
    assert torch.equal(checked_topk(view, 512), checked_topk(view.clone(), 512))


def test_row_offsets_beyond_32_bits(gpu):
    rows, width = 4096, 1 << 20
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    scores = torch.zeros(rows, width)
    wanted = torch.arange(rows)[:, None] * 100 + torch.arange(64) * 7
    scores.scatter_(1, wanted, 1.0)
    assert torch.equal(ks.topk(scores, 64).positions, wanted.int())
    del scores
    torch.cuda.empty_cache()


@pytest.mark.parametrize("boundary", [512, 1024, 2048, 4096, 8192, 16384, 32768, 33000, 65536, 131072, 262144])
def test_lengths_around_each_dispatch_boundary(device, boundary):
    for length in (boundary - 1, boundary, boundary + 1):
        scores = torch.randn(1, boundary + 8)
        checked_topk(scores[:, :length], 512)
        checked_topk(scores, 512, lengths=ints(length))
