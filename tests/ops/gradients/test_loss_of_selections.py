"""The loss' own kernels for selections: Hopper's over lists of tokens, and Triton's by block."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from keysieve.kernels.portable.indexer_loss import blocks as by_block
from keysieve.kernels.sm90.indexer_loss import lists as by_list
from tests.helpers import batch_of, ints, relative_error, same_bits, withhold
from tests.ops.gradients.problems import (
    assert_as_in_torch,
    assert_same_gradients,
    gradients_of,
    in_passes_of,
    odd_slots,
    randoms,
)


@pytest.fixture(autouse=True)
def _on_their_own(monkeypatch):
    withhold(monkeypatch, "portable", "torch")


def over_tokens(q, cache, slots, **options):
    batch = ks.Batch(ints(0)[None], ints(1))
    return lambda index_q, weights, index: [
        ks.indexer_loss(index_q, weights, ks.IndexCache(index), q, cache, batch, slots, scale=0.05, **options)
    ]


def token_problem(device, rows, heads, dim, index_heads, count):
    inputs = randoms(device, index_q=(rows, index_heads, 128), weights=(rows, index_heads), index=(count // 5, 5, 128))
    inputs["weights"] /= 8 * index_heads**0.5
    return inputs, *randoms(device, q=(rows, heads, dim), keys=(count // 5, 5, dim)).values()


@pytest.mark.parametrize(
    ("heads", "dim", "index_heads", "with_lse"),
    [(64, 576, 64, True), (3, 512, 5, False), (100, 576, 32, True), (24, 512, 16, True), (4, 64, 16, True)],
)
@pytest.mark.memcheck
def test_lists_of_tokens(tuned, monkeypatch, heads, dim, index_heads, with_lse):
    """Whole tiles are dead, the last pass has one row, and attention's cache is smaller. 64 dims are a `KVCache`."""
    in_passes_of(3, monkeypatch)
    monkeypatch.setattr(by_list, "_PAIRS", 1000)
    slots, (inputs, q, keys) = odd_slots(4, 4 * 64 + 3, 150), token_problem(tuned, 4, heads, dim, index_heads, 150)
    slots[0, :64], slots[3, 64:] = -1, 150
    slots = slots if with_lse else slots.long().where(slots != 7, 2**32 + 7)
    lse, keys = 2 + torch.randn(4, heads) if with_lse else None, keys[:-1]

    def cache(keys):
        return ks.LatentCache(keys) if dim > 64 else ks.KVCache(*[torch.stack([keys, keys.flip(2)], 2)] * 2)

    def definition(index_q, weights, index):
        def one(n):
            teacher = q[n].cpu(), cache(keys.cpu()), slots[n].cpu(), 0.05, lse[n].cpu() if with_lse else None
            return reference.indexer_loss(index_q[n], weights[n], ks.IndexCache(index), *teacher)

        return [torch.stack([one(row) for row in range(4)])]

    (got,), (wanted,) = assert_same_gradients(over_tokens(q, cache(keys), slots, lse=lse), definition, inputs)
    assert relative_error(got.cpu(), wanted) < 1e-5


@pytest.mark.parametrize(("heads", "count"), [(64, 3000), (128, 40000)])
def test_many_lists_of_any_length(hopper, monkeypatch, heads, count):
    slots, (inputs, q, keys) = (
        torch.randint(count, (2100, 700)).int(),
        token_problem(hopper, 2100, heads, 576, 64, count),
    )
    slots.masked_fill_(torch.rand(slots.shape) < torch.rand(len(slots), 1), -1)
    assert_as_in_torch(monkeypatch, over_tokens(q, ks.LatentCache(keys), slots), inputs)


def test_nan_stays_with_its_row_and_a_mass_that_underflows_teaches(tuned):
    """Row 2 has no keys, and no row has key 0. Then the index keys are frozen."""
    (inputs, q, keys), slots = token_problem(tuned, 3, 8, 512, 8, 5), ints(1, 2, 3, 4, -1, 5).view(3, 2)
    loss, faint = (over_tokens(q, ks.LatentCache(keys), slots, lse=torch.full((3, 8), one)) for one in (0.0, 1000.0))
    (wanted,), d_loss, clean = gradients_of(loss, inputs)
    torch.testing.assert_close(faint(**inputs)[0], wanted, rtol=0, atol=1e-3)
    q[1:] = keys[0, 0] = inputs["index_q"][2] = inputs["weights"][2] = inputs["index"][0, 0] = math.nan
    (got,), _, found = gradients_of(loss, inputs, d_loss)
    assert got.isnan().tolist() == [False, True, False]
    assert all(torch.equal(found[name][::2], clean[name][::2]) for name in ("index_q", "weights"))
    assert found["index"][0].isnan().any(1).tolist() == [False, False, False, True, True]

    index = inputs.pop("index")
    frozen = gradients_of(lambda **given: loss(index=index, **given), inputs, d_loss)[2]
    assert all(same_bits(frozen[name][::2], found[name][::2]) for name in inputs)


def test_a_full_sum_does_not_overflow_and_a_small_one_keeps_its_digits(tuned):
    """Every listing of key 0 has all the student's mass and none of the target's. Keys 2 and 3 are the last row's."""
    rows = 4 if tuned == "emulated" else 2047
    index, keys = torch.zeros(4, 1, 128).bfloat16(), torch.zeros(4, 1, 512).bfloat16()
    index[::2], index[1::2], keys[1::2] = 1, 2**-10, 8
    inputs = {"index_q": torch.ones(rows + 1, 64, 128).bfloat16(), "weights": torch.ones(rows + 1, 64), "index": index}
    slots, d_loss = ints(0, 1).repeat(rows + 1, 1), torch.ones(rows + 1)
    slots[-1], d_loss[-1] = ints(2, 3), 2**-70
    loss = over_tokens(torch.ones(rows + 1, 1, 512).bfloat16(), ks.LatentCache(keys), slots)
    wanted = 64 * torch.tensor([rows, -rows, 2**-70, -(2**-70)])
    assert torch.equal(
        gradients_of(loss, inputs, [d_loss])[2]["index"], wanted.bfloat16().view(4, 1, 1).expand_as(index)
    )


def over_blocks(q, k, batch, blocks, size, **options):
    cache = ks.KVCache(k, k)
    return lambda index_q, index: [
        ks.indexer_loss(
            index_q, None, ks.IndexCache(index), q, cache, batch, blocks, scale=0.1, block_size=size, **options
        )
    ]


@pytest.mark.parametrize(("size", "shared", "with_lse"), [(128, False, True), (35, True, False), (140, False, True)])
@pytest.mark.memcheck
def test_blocks(tuned, monkeypatch, size, shared, with_lse):
    """Two requests share a page, one has a page outside the cache, one is empty, and the last row is padding."""
    monkeypatch.setattr(by_block, "_MOST_ENTRIES", 2)
    monkeypatch.setattr(by_block, "_VALUES", 2 * 3 * 140 * 4)
    batch, rows = batch_of([(150, 3), (0, 0), (2, 2), (40, 1)], 10)
    batch.page_table[3, 0], batch.page_table[3, 1], rows = batch.page_table[0, 0], 99, rows + 1
    inputs = randoms(tuned, index_q=(rows, 2, 24), index=(60, 10, 24))
    q, k = randoms(tuned, q=(rows, 6, 40), k=(60, 10, 2, 40)).values()
    blocks = torch.randint(-1, 150 // size + 2, (rows, 1 if shared else 2, 3))
    blocks[0, 0], blocks[5, 0, 0] = torch.tensor([2**40, 0, 0]), 0
    lse, found = 2 + torch.randn(rows, 6) if with_lse else None, reference.rows_of(batch, rows, 10)

    def definition(index_q, index):
        def one(n):
            positions = (blocks[n, ..., None].cpu() * size + torch.arange(size)).flatten(1)
            seen = (positions >= 0) & (positions < found[n][1])
            slots = reference.slots_of(batch.page_table[found[n][0]].cpu(), 10, positions * seen).where(seen, -1)
            teacher = q[n].cpu(), ks.KVCache(k.cpu(), k.cpu()), slots, 0.1, lse[n].cpu() if with_lse else None
            return reference.indexer_loss(index_q[n], None, ks.IndexCache(index), *teacher)

        return [torch.stack([one(row) for row in range(rows)])]

    ours = over_blocks(q, k, batch, blocks[:, 0] if shared else blocks, size, lse=lse)
    (got,), (wanted,) = assert_same_gradients(ours, definition, inputs)
    assert relative_error(got.cpu(), wanted) < 1e-5


def test_minimax_m3s_shape(hopper, monkeypatch):
    rows, pages = 9000, 80
    q, k = randoms(hopper, q=(rows, 64, 128), k=(pages, 128, 4, 128)).values()
    batch, blocks = ks.Batch(torch.randperm(pages)[None], ints(10000)), torch.rand(rows, 4, pages).argsort()[..., :16]
    inputs = randoms(hopper, index_q=(rows, 4, 128), index=(pages, 128, 128))
    assert_as_in_torch(monkeypatch, over_blocks(q, k, batch, blocks, 128), inputs)


def test_a_blocks_unseen_nan_reaches_no_row(tuned):
    """Then the index keys are frozen."""
    inputs = randoms(tuned, index_q=(4, 1, 16), index=(1, 32, 16))
    q, k = randoms(tuned, q=(4, 2, 16), k=(1, 32, 1, 16)).values()
    loss = over_blocks(q, k, ks.Batch(ints(0)[None], ints(5)), torch.zeros(4, 1).int(), 32)
    (wanted,), d_loss, clean = gradients_of(loss, inputs)
    inputs["index"][0, 3:] = k[0, 4:] = math.nan
    (got,), _, found = gradients_of(
        lambda index_q: loss(index_q, inputs["index"]), {"index_q": inputs["index_q"]}, d_loss
    )
    assert torch.equal(got[:2], wanted[:2])
    assert torch.equal(found["index_q"][:2], clean["index_q"][:2])
    assert got[2:].isnan().all()
    assert found["index_q"][2:].isnan().all()
