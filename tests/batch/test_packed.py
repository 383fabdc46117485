"""`Batch.packed`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import keysieve as ks
from keysieve import reference
from keysieve.batch import packed
from keysieve.kernels.portable.attention_bwd import block_schedule as items
from tests.helpers import ints, relative_error, same_bits
from tests.ops.gradients.problems import gradients_of

BOUNDS = (0, 9, 9, 10, 23)


def visible_slots(batch, rows):
    found = reference.rows_of(batch, rows, 1)
    return [batch.page_table[request, :seen].tolist() for request, seen in found]


@pytest.mark.parametrize("max_length", [None, 13, 50])
def test_a_row_sees_its_own_sequence_up_to_itself(max_length):
    batch = ks.Batch.packed(torch.tensor(BOUNDS), max_length)
    firsts = [0] * 9 + [9] + [10] * 13
    assert visible_slots(batch, 23) == [list(range(first, row + 1)) for row, first in enumerate(firsts)]
    assert batch.new_slots(23, 1).tolist() == list(range(23))


def test_compressed_keys_lie_end_to_end():
    batch = ks.Batch.packed(ints(*BOUNDS), compression=4)
    assert [slot for slot in batch.new_slots(23, 1).tolist() if slot >= 0] == list(range(5))
    assert [visible_slots(batch, 23)[row] for row in (2, 3, 8, 9, 13, 22)] == [[], [0], [0, 1], [], [2], [2, 3, 4]]


@pytest.mark.parametrize("compression", [1, 2])
def test_local_queries_get_what_they_would_among_all(real_device, compression):
    bounds, local = ints(*BOUNDS), ints(0, 1, 7, 8, 10, 21, 22)
    q, keys, weights = torch.randn(23, 2, 64).bfloat16(), torch.randn(23, 1, 64).bfloat16(), torch.randn(23, 2)

    def layer(rows, batch):
        chosen = ks.select_tokens(q[rows], weights[rows], ks.IndexCache(keys), batch, 3)
        cache = ks.KVCache(keys[:, None], keys[:, None])
        return chosen.slots, ks.paged_attention(q[rows], cache, batch, scale=0.1, batch_invariant=True).out

    whole = layer(slice(None), ks.Batch.packed(bounds, compression=compression))
    own = layer(local, ks.Batch.packed(bounds, 13, queries=local, compression=compression))
    assert all(same_bits(got, wanted[local]) for got, wanted in zip(own, whole, strict=True))


def test_no_sequences():
    assert visible_slots(ks.Batch.packed(ints(0), queries=ints()), 0) == []


@pytest.mark.parametrize(
    ("bounds", "queries", "message"),
    [
        ((1, 3), None, "cu_seqlens do not"),
        ((0, 3, 2), None, "cu_seqlens do not"),
        ((0, 3), ints(1, 0), "queries do not"),
    ],
)
def test_values_are_checked_where_they_are_read(bounds, queries, message):
    with pytest.raises(ValueError, match=message):
        ks.Batch.packed(ints(*bounds), queries=queries)


def attend(batch, rows=64, keys=64, view=(slice(None), None)):
    k = torch.zeros(keys, 1, 8)[view]
    return ks.paged_attention(torch.zeros(rows, 1, 8), ks.KVCache(k, k), batch, scale=1.0)


MISTAKES = {
    "cu_seqlens do not ascend": lambda: attend(ks.Batch.packed(ints(1, 64), 64)),
    "cu_seqlens do not": lambda: attend(ks.Batch.packed(ints(0, 70, 64), 70)),
    "max_length is less than": lambda: attend(ks.Batch.packed(ints(0, 40, 64), 32)),
    "cu_seqlens' last entry, the total": lambda: attend(ks.Batch.packed(ints(0, 40), 40)),
    "the rows are not as many": lambda: attend(ks.Batch.packed(ints(0, 40, 64), 40), rows=32),
    "one for each of queries": lambda: attend(ks.Batch.packed(ints(0, 64), 64, queries=ints(1, 2)), rows=3),
    "queries do not ascend": lambda: attend(ks.Batch.packed(ints(0, 64), 64, queries=ints(1, 0)), rows=2),
    "queries lie outside": lambda: attend(ks.Batch.packed(ints(0, 40), 40, queries=ints(1, 50)), rows=2),
    "the cache has fewer keys": lambda: attend(ks.Batch.packed(ints(0, 40, 64), 40), keys=40),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_value_is_refused(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_value_that_the_host_cannot_read_fails_an_assertion(monkeypatch, message):
    monkeypatch.setattr(packed, "is_compiling", lambda: True)
    with pytest.raises(RuntimeError, match=message):
        MISTAKES[message]()


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match=r"the page size is 64; .* keys\[:, None\]"):
        attend(ks.Batch.packed(ints(0, 40, 64)), view=None)
    with pytest.raises(ValueError, match=r"new_slots takes a Batch\.packed without queries"):
        ks.Batch.packed(ints(0, 40, 64), queries=ints(3, 50)).new_slots(2, 1)


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize(("compression", "some_rows"), [(1, False), (2, True)])
def test_one_long_sequence_among_short_ones_gets_what_a_whole_table_gives(
    real_device, monkeypatch, waits, compression, some_rows
):
    """The lines of the table then overlap, and the backward pass lists only the tiles that a row sees."""
    bounds = ints(0, 2, 0, 1, 190, *[1, 0, 2] * 9, 70, 3).cumsum(0)
    tokens, keys = int(bounds[-1]), int((bounds.diff() // compression).sum())
    queries = torch.arange(1, tokens, 3) if some_rows else None
    rows = tokens if queries is None else len(queries)
    monkeypatch.setattr(packed, "_SMALL_TABLE", 0)
    monkeypatch.setattr(packed, "is_compiling", lambda: not waits)
    batch = ks.Batch.packed(bounds, None if waits else 200, queries=queries, compression=compression)
    assert batch.paged(rows, keys, 1).requests > batch.requests
    inputs = {"q": torch.randn(rows, 2, 64).bfloat16(), "k": torch.randn(keys, 1, 1, 64).bfloat16()}

    def layer(batch, q, k):
        cache, index, weights = ks.KVCache(k, k), ks.IndexCache(k[:, 0]), torch.ones(rows, 2)
        slots = ks.select_tokens(q, weights, index, batch, 5, hint=torch.zeros(batch.requests, 5).int()).slots
        blocks = ks.select_blocks(q[:, :1], index, batch, 2, block_size=32)
        return [
            ks.paged_attention(q, cache, batch, scale=0.1).out,
            ks.block_attention(q, cache, batch, blocks, scale=0.1, block_size=32).out,
            ks.indexer_loss(q, weights, index, q, cache, batch, slots, scale=0.1),
        ]

    whole = ks.Batch(
        batch.page_table, batch.lengths, batch.query_starts, compression=compression, visible=batch.visible
    )
    wanted, d_results, exact = gradients_of(lambda **own: layer(whole, **own), inputs)
    monkeypatch.setattr(items, "_FEW_TILES", 0)
    got, _, found = gradients_of(lambda **own: layer(batch, **own), inputs, d_results)
    for ours, theirs in zip([*got, *found.values()], [*wanted, *exact.values()], strict=True):
        assert relative_error(ours, theirs) < 6e-3


class Largest(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("waits", [False, True])
def test_memory_follows_the_tokens(monkeypatch, waits):
    monkeypatch.setattr(packed, "is_compiling", lambda: not waits)
    bounds, tokens = ints(0, 1 << 14, *[16] * 1024).cumsum(0), 1 << 15
    with Largest() as largest:
        batch = ks.Batch.packed(bounds, 1 << 14)
        assert torch.equal(batch.new_slots(tokens, 1), torch.arange(tokens).int())
    assert largest.bytes < 32 * tokens
