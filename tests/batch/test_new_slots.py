"""`Batch.new_slots`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import keysieve as ks
from keysieve import reference
from tests.helpers import batch_of, captured, ints

TABLE = [[5, 2, 7], [0, 9, 1]]


def slots(rows, *arguments, table=TABLE, **options):
    got = ks.Batch(torch.tensor(table), *arguments, **options).new_slots(rows, 4)
    assert got.dtype == torch.int32
    return got.tolist()


def test_each_row_gets_its_own_positions_slot(device):
    assert slots(6, ints(6, 2)) == [23, 8, 9, -1, 0, 1]
    assert slots(6, ints(6, 9), ints(1, 2, 4)) == [-1, 9, 39, 4, -1, -1]
    assert slots(2, ints(6, 9), visible=ints(0, 12)) == [9, 4]


def test_a_compressed_key_comes_from_the_row_that_completes_it(device):
    assert slots(10, ints(20, 3), compression=4) == [23, -1, -1, -1, 8, *[-1] * 5]


def test_nothing_goes_past_the_table_or_to_a_page_without_slots(device):
    assert slots(4, ints(13, -5)) == [31, -1, -1, -1]
    assert slots(2, torch.tensor([2**62, -(2**63)])) == [-1, -1]
    assert slots(3, ints(1, 1, 4), table=[[-1], [2**29], [2**29 - 1]]) == [-1, -1, 2**31 - 1]
    assert ks.Batch(torch.zeros(1, 0).int(), ints(3)).new_slots(2, 4).tolist() == [-1, -1]
    assert ks.Batch(torch.zeros(0, 2).int(), ints(), ints(0)).new_slots(1, 4).tolist() == [-1]
    with pytest.raises(ValueError, match="rows is 3, which do not divide among 2 requests"):
        slots(3, ints(6, 2))


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 6)), min_size=1, max_size=5))
def test_a_rows_key_is_the_last_that_it_sees(requests):
    batch, rows = batch_of(requests, 3)
    owners = reference.rows_of(batch, rows + 1, 3)
    wanted = [int(reference.slots_of(batch.page_table[one], 3, ints(seen - 1))) if seen else -1 for one, seen in owners]
    assert batch.new_slots(rows + 1, 3).tolist() == wanted


def test_it_replays_in_a_graph(gpu):
    batch = ks.Batch(torch.tensor(TABLE), ints(0, 0), ints(0, 0, 0))
    graph, got = captured(lambda: batch.new_slots(3, 4))
    batch.lengths.copy_(ints(6, 9)), batch.query_starts.copy_(ints(0, 1, 3))
    graph.replay()
    assert got.tolist() == [9, 39, 4]
