"""`indexer_loss`."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import keysieve as ks
from keysieve import reference
from keysieve.kernels.common import tiles
from keysieve.runtime.backends import HostFunction
from tests.helpers import batch_of, ints, relative_error, same_bits
from tests.ops.gradients.problems import assert_same_gradients, gradients_of, randoms

FORMS = [("latent", "listed"), ("latent", "visible"), ("grouped", "blocks")]
FORMS += [("M3", keys) for keys in ("listed", "visible", "blocks")]


def assert_as_defined(device, requests, form, keys, with_lse, k=6):
    batch, rows = batch_of(requests, 4)
    lists = torch.randint(-1, 62 if keys == "listed" else 5, (rows, 2, k) if form == "M3" else (rows, k))
    shapes = {"index_q": (rows, 2, 8)} if form == "M3" else {"index_q": (rows, 5, 8), "weights": (rows, 5)}
    inputs = randoms(device, index=(15, 4, 8), **shapes)
    q, pages = randoms(device, q=(rows, 6, 512), k=(15, 4, 512)).values()
    q = q if form == "latent" else q[..., :256]
    lse = 2 + torch.randn(rows, 6) if with_lse else None
    given = {"visible": {}, "listed": {"slots": lists}, "blocks": {"slots": lists, "block_size": 3}}[keys]

    def cache(k):
        return ks.LatentCache(k) if form == "latent" else ks.KVCache(*[k.unflatten(2, (2, 256))] * 2)

    def ours(index_q, index, weights=None):
        return [
            ks.indexer_loss(
                index_q, weights, ks.IndexCache(index), q, cache(pages), batch, scale=0.05, lse=lse, **given
            )
        ]

    def slots_of(row):
        request, seen = reference.rows_of(batch, rows, 4)[row]
        if keys == "listed":
            return lists[row].cpu()
        positions = (lists[row, ..., None].cpu() * 3 + torch.arange(3)).flatten(-2) if given else torch.arange(seen)
        slots = reference.slots_of(batch.page_table[request].cpu(), 4, positions.clamp(min=0))
        return slots.where((positions >= 0) & (positions < seen), -1)

    def definition(index_q, index, weights=None):
        def one(n):
            student = index_q[n], None if weights is None else weights[n], ks.IndexCache(index)
            own_lse = None if lse is None else lse[n].cpu()
            return reference.indexer_loss(*student, q[n].cpu(), cache(pages.cpu()), slots_of(n), 0.05, own_lse)

        return [torch.stack([one(row) for row in range(rows)])]

    (got,), (wanted,) = assert_same_gradients(ours, definition, inputs)
    assert got.dtype == torch.float32
    assert relative_error(got.cpu(), wanted) < 1e-5


@pytest.mark.parametrize("with_lse", [False, True])
@pytest.mark.parametrize(("form", "keys"), FORMS)
def test_the_loss_and_its_gradients(real_device, tiling, form, keys, with_lse):
    assert_as_defined(real_device, [(19, 4), (3, 3), (0, 1)], form, keys, with_lse)


@pytest.mark.parametrize(("form", "keys"), FORMS)
def test_on_the_kernels(on_the_kernels, monkeypatch, form, keys):
    """A list is longer than the kernels' tiles, and a range is split."""
    monkeypatch.setattr(tiles, "_MOST_SHARED_KEYS", 11)
    k = 131 if (form, keys) == ("latent", "listed") else 6
    assert_as_defined(on_the_kernels, [(19, 2), (0, 1)], form, keys, with_lse=keys == "visible", k=k)


def small(device):
    inputs = randoms(device, index_q=(6, 3, 8), weights=(6, 3), index=(6, 1, 8), q=(6, 2, 16), k=(6, 1, 1, 16))
    return inputs, ks.Batch.packed(ints(0, 6))


def loss_of(batch, index_q, weights, index, q, k, **options):
    return [ks.indexer_loss(index_q, weights, ks.IndexCache(index), q, ks.KVCache(k, k), batch, scale=0.3, **options)]


def test_it_is_the_divergence_from_the_heads_summed_weights(device):
    inputs, batch = small(device)
    index_q, weights, index, q, k = (value.double() for value in inputs.values())
    target = (0.3 * q[-1] @ k[:, 0, 0].T).softmax(1).mean(0)
    scores = weights[-1] @ (index_q[-1] @ index[:, 0].T).relu()
    wanted = torch.nn.functional.kl_div(scores.log_softmax(0), target, reduction="sum")
    assert loss_of(batch, **inputs)[0][-1].item() == pytest.approx(wanted.item(), rel=1e-5)


def test_attention_gets_no_gradient_and_the_rest_repeat(real_device):
    inputs, batch = small(real_device)
    _, d_loss, first = gradients_of(lambda **given: loss_of(batch, **given), inputs)
    again = gradients_of(lambda **given: loss_of(batch, **given), inputs, d_loss)[2]
    assert [name for name, found in first.items() if found.any()] == ["index_q", "weights", "index"]
    assert all(same_bits(first[name], again[name]) for name in inputs)


def assert_that_a_mass_that_underflows_teaches(device):
    """As where a sink or a window takes all but exp(-1000) of each head."""
    with torch.device("cpu"):  # every device gets the same values, in which no row's loss is near 0
        drawn, _ = small(device)
    inputs = {name: one.to(torch.get_default_device()) for name, one in drawn.items()}
    batch = ks.Batch.packed(ints(0, 6))
    lse = torch.zeros(6, 2)
    usual, faint = (loss_of(batch, **inputs, lse=lse + shift)[0] for shift in (0, 1000))
    torch.testing.assert_close(faint, usual, rtol=0, atol=1e-3)
    assert usual[1:].min() > 0.01


def assert_that_padding_gives_zeros(device):
    inputs, _ = small(device)
    batch = ks.Batch(torch.arange(5)[None], ints(5), ints(0, 5))
    inputs["index_q"][5] = inputs["weights"][5] = inputs["q"][5] = inputs["index"][5] = inputs["k"][5] = math.nan
    (loss,), _, found = gradients_of(lambda **given: loss_of(batch, **given), inputs)
    assert loss[5] == 0
    assert all(one.isfinite().all() and not one[5].any() for one in found.values())


EDGES = pytest.mark.parametrize("check", [assert_that_a_mass_that_underflows_teaches, assert_that_padding_gives_zeros])


@EDGES
def test_edges(device, check):
    check(device)


@EDGES
def test_edges_on_the_kernels(on_the_kernels, check):
    check(on_the_kernels)


def test_the_kernels_add_no_gradient_to_frozen_keys_and_change_no_other(on_the_kernels):
    inputs, batch = small(on_the_kernels)
    _, d_loss, wanted = gradients_of(lambda **given: loss_of(batch, **given), inputs)
    index = inputs.pop("index")
    found = gradients_of(lambda **given: loss_of(batch, index=index, **given), inputs, d_loss)[2]
    assert all(same_bits(found[name], wanted[name]) for name in inputs)


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.values = max(self.values, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_memory_does_not_follow_rows_times_length(monkeypatch):
    monkeypatch.setattr(tiles, "VALUES_ON_CPU", 1 << 14)
    monkeypatch.setattr(tiles, "_MOST_SHARED_KEYS", 128)
    index_q, weights, index, q, k = randoms(
        "reference", a=(512, 2, 4), b=(512, 2), c=(512, 1, 4), d=(512, 2, 4), e=(512, 1, 1, 4)
    ).values()
    index_q.requires_grad_(), index.requires_grad_()
    inside = HostFunction._run

    def watched(self, frame):
        with largest:  # from outside, it would not see into the operators
            inside(self, frame)

    largest = Largest()
    monkeypatch.setattr(HostFunction, "_run", watched)
    loss_of(ks.Batch.packed(ints(0, 512)), index_q, weights, index, q, k)[0].sum().backward()
    assert 0 < largest.values <= 1 << 14


def test_index_keys_that_were_written_are_named():
    (inputs, batch), cache = small("reference"), ks.IndexCache(torch.zeros(6, 1, 8))
    cache.write(torch.arange(6), inputs["index"][:, 0].requires_grad_())
    with pytest.raises(RuntimeError, match="stored in index_cache"):
        loss_of(batch, **inputs | {"index": cache.buffer})[0].sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index": torch.zeros(3, 2, 8)}, "the page size is 2"),
        ({"index": torch.zeros(5, 1, 8)}, "the cache has fewer keys"),
        ({"weights": None}, "index_q has 3 heads and weights is None"),
        ({"block_size": 4}, "block_size is 4, but slots is None"),
        ({"slots": torch.zeros(6, 1, 2).int()}, r"slots has shape \[6, 1, 2\]"),
    ],
)
def test_refusals(change, message):
    inputs, batch = small("reference")
    with pytest.raises(ValueError, match=message):
        loss_of(batch, **inputs | change)


def test_caches_of_two_page_sizes_are_refused():
    inputs, _ = small("reference")
    batch = ks.Batch(torch.arange(6)[None], ints(6), ints(0, 6))
    with pytest.raises(ValueError, match="cache has pages of 1 and index_cache of 2"):
        loss_of(batch, **inputs | {"index": torch.zeros(3, 2, 8)})
