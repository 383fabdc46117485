"""The meaning of each argument of `topk`."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from tests.helpers import POISON, assert_same_selection, captured, checked_topk, ints, ramp, shuffled_table


def test_a_small_example(device):
    scores = torch.tensor([[1.0, 5.0, 3.0, 3.0, 9.0, 0.0], [7.0, 2.0, 8.0, 9.0, 9.0, 9.0]])
    table = torch.tensor([[4, 2, 0], [1, 3, 5]])
    got = ks.topk(scores, 3, lengths=ints(6, 2), page_table=table, page_size=2, return_scores=True)
    assert got.positions.tolist() == [[1, 2, 4], [0, 1, -1]]
    assert got.slots.tolist() == [[9, 4, 0], [2, 3, -1]]
    assert got.scores.tolist() == [[5.0, 3.0, 9.0], [7.0, 2.0, -math.inf]]
    assert got.positions.dtype == got.slots.dtype == torch.int32


def test_outputs_that_are_not_asked_for_are_none(device):
    positions, slots, scores = ks.topk(ramp(10)[None], 2)
    assert (positions.tolist(), slots, scores) == ([[8, 9]], None, None)


@pytest.mark.parametrize("wanted", ["positions", "slots", "scores"])
def test_out_gets_exactly_the_buffers_given(device, wanted):
    scores, table = torch.randn(2, 300), shuffled_table(2, 300)
    buffer = torch.full((2, 9), POISON, dtype=torch.float32 if wanted == "scores" else torch.int32)
    out = ks.Selection(**{wanted: buffer})
    got = ks.topk(scores, 9, page_table=table, out=out)
    assert all(a is b for a, b in zip(got, out, strict=True))
    assert torch.equal(buffer, getattr(reference.topk(scores, 9, page_table=table), wanted))


def test_strided_inputs_and_outputs(device):
    scores, table = torch.randn(700, 3).T, shuffled_table(22, 3).T[:, ::2]
    lengths = torch.tensor([[700, 0], [13, 0], [500, 0]])[:, 0]
    both, transposed = torch.full((3, 70), POISON, dtype=torch.int32), torch.zeros(32, 3).T
    out = ks.Selection(both[:, :32], both[:, 35:67], transposed)
    arguments = {"lengths": lengths, "page_table": table, "page_size": 64}
    ks.topk(scores, 32, out=out, **arguments)
    assert_same_selection(out, reference.topk(scores, 32, **arguments))
    assert (both[:, 32:35] == POISON).all()
    assert (both[:, 67:] == POISON).all()


def test_positions_count_from_the_start(device):
    got = checked_topk(ramp(100).expand(4, -1), 2, starts=ints(10, 97, 200, -5), lengths=ints(5, 50, 5, 5))
    assert got.tolist() == [[3, 4], [1, 2], [-1, -1], [3, 4]]
    assert checked_topk(ramp(100)[None], 2, starts=ints(10)).tolist() == [[88, 89]]


def test_lengths_clamp_to_the_row_and_the_table(device):
    lengths = torch.tensor([-3, 2**40, -(2**40) + 7, 2**32 + 5])
    assert checked_topk(ramp(100).expand(4, -1), 1, lengths=lengths).tolist() == [[-1], [99], [-1], [99]]
    assert checked_topk(ramp(100)[None], 1, page_table=ints(3, 1)[None], page_size=8).tolist() == [[15]]


@pytest.mark.parametrize("page_size", [1, 2, 3, 48, 64, 1000, 1 << 23])
def test_any_page_size(device, page_size):
    table = shuffled_table(2, -(-3000 // page_size))
    checked_topk(torch.randn(3, 3000), 700, page_table=table, page_size=page_size, requests=ints(1, 0, 1))


def test_bad_pages_and_requests_spoil_only_their_own_row(device):
    table = torch.tensor([[0, 1], [-1, 2**40], [2**29 - 1, 2**29]])
    requests = torch.tensor([0, 1, 2, 3, -1])
    got = ks.topk(torch.zeros(5, 8), 8, page_table=table, page_size=4, requests=requests)
    assert got.slots.tolist() == [list(range(8)), [-1] * 8, [*range(2**31 - 4, 2**31), *[-1] * 4], [-1] * 8, [-1] * 8]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [3000, 50000])
def test_sixteen_bit_scores(device, dtype, width):
    scores = torch.randn(2, width).to(dtype)
    scores[1, ::5], scores[1, 3::1001] = math.nan, math.inf
    checked_topk(scores, 777)


@pytest.mark.parametrize("k", [1, 31, 4095, 4096])
def test_any_k(device, k):
    checked_topk(torch.randn(4, 30000), k, lengths=ints(30000, k, k + 1, 8192))


def test_the_longest_row(real_device):
    checked_topk(torch.randn(2, 1 << 22), 4096, page_table=shuffled_table(2, 1 << 21), page_size=3)


def test_the_hint_may_be_the_output(device):
    scores = torch.randn(2, 20000)
    out = ks.topk(scores, 100)
    scores += 0.3 * torch.randn_like(scores)
    ks.topk(scores, 100, hint=out.positions, hint_shift=ints(0, 1), out=out)
    assert torch.equal(out.positions, reference.topk(scores, 100).positions)


def test_a_hint_buffer_receives_the_positions(device):
    hints = ks.HintBuffer(3, 50, draft_width=2)
    for rows in (6, 4):
        scores = torch.randn(rows, 10000)
        got = ks.topk(scores, 50, hint=hints)
        assert got.positions.data_ptr() == hints.positions.data_ptr()
        assert torch.equal(hints.positions[:rows], reference.topk(scores, 50).positions)


def test_a_hint_buffer_feeds_each_replay_from_the_last(gpu):
    scores, hints = torch.randn(200, 40000), ks.HintBuffer(100, 512, draft_width=2)
    graph, got = captured(lambda: ks.topk(scores, 512, hint=hints))
    for _ in range(5):
        scores.copy_(scores.roll(1, 1) + 0.2 * torch.randn_like(scores))
        graph.replay()
        assert torch.equal(got.positions, scores.sort(descending=True, stable=True).indices[:, :512].sort().values)
