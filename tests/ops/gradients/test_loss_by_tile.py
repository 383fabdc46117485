"""`indexer_loss` over ranges, where rows share their keys."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from keysieve.kernels.portable.indexer_loss import range_plan as plan
from tests.conftest import EMULATED
from tests.helpers import captured, ints, relative_error, replan, same_bits, withhold
from tests.ops.gradients.problems import assert_same_gradients, gradients_of, randoms

PAGE_SIZE = 12
# Attention's heads, KV heads and dim, and the indexer's heads and dim. A latent has no KV heads.
FORMS = {
    "grouped": (6, 2, 24, 3, 16),
    "M3": (4, 2, 16, 2, 8),
    "latent": (16, 0, 512, 4, 16),
    "latent, odd heads": (2, 0, 576, 1, 16),
    "Qwen3-8B": (32, 8, 128, 16, 128),
    "V3.2": (128, 0, 576, 64, 128),
    "V3.2, half": (64, 0, 576, 64, 128),
    "V4, half": (32, 0, 512, 100, 256),
    "wide": (8, 2, 256, 128, 200),
    "MiniMax-M3": (64, 4, 128, 4, 128),
}


@pytest.fixture(autouse=True)
def _never_by_list(monkeypatch):
    withhold(monkeypatch, "portable", "torch")


class Problem:
    """Requests of (keys, rows), which share some pages and lack some, and then a row that none owns."""

    def __init__(self, form, requests, with_lse=True):
        heads, kv_heads, dim, index_heads, index_dim = FORMS[form]
        (lengths, counts), self.is_latent = zip(*requests, strict=True), not kv_heads
        rows, columns = sum(counts) + 1, -(-max(lengths) // PAGE_SIZE)
        table = torch.randint(2 * columns, (len(requests), columns))
        table[0, 1], table[-1, 0] = -1, 2 * columns
        self.batch = table, ints(*lengths), ints(0, *counts).cumsum(0)
        shapes = {"index_q": (rows, index_heads, index_dim), "index": (2 * columns, PAGE_SIZE, index_dim)}
        self.inputs = randoms("kernels", **shapes)
        if "M3" not in form:
            self.inputs["weights"] = torch.randn(rows, index_heads) * (index_heads * index_dim) ** -0.5
        self.q, self.keys = randoms(
            "kernels", q=(rows, heads, dim), k=(2 * columns, PAGE_SIZE, kv_heads or 1, dim)
        ).values()
        self.lse, self.scale = 5 + torch.randn(rows, heads) if with_lse else None, 2 * dim**-0.5

    def arguments(self, index_q, index, weights=None):
        q, keys = self.q.to(index_q), self.keys.to(index_q)
        cache = ks.LatentCache(keys[:, :, 0]) if self.is_latent else ks.KVCache(keys, keys)
        return index_q, weights, ks.IndexCache(index), q, cache, ks.Batch(*(one.to(q.device) for one in self.batch))

    def loss(self, **inputs):
        lse = None if self.lse is None else self.lse.to(inputs["index"].device)
        return [ks.indexer_loss(*self.arguments(**inputs), scale=self.scale, lse=lse)]

    def check(self, every=1):
        """The loss of one row in so many, and its gradients."""
        rows = range(0, len(self.q), every)

        def definition(**inputs):
            index_q, weights, index, q, cache, batch = self.arguments(**inputs)
            found = reference.rows_of(batch, len(q), PAGE_SIZE)

            def one(row):
                request, seen = found[row]
                slots = reference.slots_of(batch.page_table[request], PAGE_SIZE, torch.arange(seen))
                student = index_q[row], None if weights is None else weights[row], index
                lse = None if self.lse is None else self.lse[row].cpu()
                return reference.indexer_loss(*student, q[row], cache, slots, self.scale, lse)

            return [torch.stack([one(row) for row in rows])]

        (got,), (wanted,) = assert_same_gradients(lambda **own: [self.loss(**own)[0][::every]], definition, self.inputs)
        assert relative_error(got.cpu(), wanted) < 1e-5


@pytest.mark.parametrize(
    ("form", "with_lse"), [("grouped", True), ("M3", False), ("latent", True), ("latent, odd heads", False)]
)
def test_requests_that_share_a_pass(tuned, form, with_lse):
    Problem(form, [(140, 19), (0, 2), (30, 30)], with_lse).check()


def test_requests_that_take_several_passes(kernels, monkeypatch):
    replan(monkeypatch, plan, PAIRS=2 * plan.PADDING**2, CHUNK=64)
    Problem("grouped", [(20, 5), (135, 135), (40, 3), (9, 9)]).check(every=3)


@pytest.mark.parametrize("kernels", [EMULATED[1]], indirect=True)
def test_more_index_heads_than_a_small_tile_holds(kernels):
    Problem("wide", [(40, 18)]).check(every=3)


@pytest.mark.parametrize("with_lse", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_at_length(gpu, monkeypatch, form, with_lse):
    replan(monkeypatch, plan, PAIRS=1 << 20)
    Problem(form, [(700, 700), (3, 3), (0, 1), (2500, 1100), (300, 77), (65, 65)], with_lse).check(every=131)


@pytest.mark.parametrize(
    ("seen", "wanted"),
    [
        ([[100] * 100, [28] * 28], [(0, 128, 128)]),
        ([[5], range(1, 301), [7], [8]], [(0, 1, 5), (1, 129, 128), (129, 257, 256), (257, 301, 300), (301, 303, 15)]),
        ([[200], [100], [0] * 200], [(0, 1, 200), (1, 202, 100)]),
    ],
)
def test_passes(monkeypatch, seen, wanted):
    monkeypatch.setattr(plan, "PAIRS", 2 * plan.PADDING**2)
    request, seen = torch.tensor([(n, one) for n, own in enumerate(seen) for one in own]).T
    assert [(rows.start, rows.stop, keys) for rows, keys in plan.passes(request, seen)] == wanted


@pytest.mark.parametrize("form", ["grouped", "latent"])
def test_what_a_row_does_not_see_cannot_reach_it(tuned, form):
    problem = Problem(form, [(36, 20)])
    problem.batch[0][0] = ints(0, 1, 2)
    (loss,), d_loss, wanted = gradients_of(problem.loss, problem.inputs)
    for padding in (problem.q, problem.lse, problem.inputs["index_q"], problem.inputs["weights"]):
        padding[-1] = math.nan
    assert all(map(same_bits, gradients_of(problem.loss, problem.inputs, d_loss)[2].values(), wanted.values()))
    problem.keys[2, -1, :, 1], problem.inputs["index"][2, -2, 0] = math.nan, -math.inf
    (spoiled,), _, found = gradients_of(problem.loss, problem.inputs, d_loss)
    for got, clean in ((spoiled, loss), *((found[name], wanted[name]) for name in ("index_q", "weights"))):
        assert same_bits(got[:18], clean[:18])
        assert got[18:20].isnan().all()
        assert not got[20].any()


@pytest.mark.parametrize("form", ["grouped", "latent"])
def test_a_mass_that_underflows_teaches(tuned, form):
    problem = Problem(form, [(60, 16)])
    (usual,) = problem.loss(**problem.inputs)
    problem.lse += 1000
    torch.testing.assert_close(problem.loss(**problem.inputs)[0], usual, rtol=0, atol=1e-3)
    assert usual[:-1].min() > 0.01


def test_frozen_keys_and_strided_queries_change_no_bit(tuned):
    problem = Problem("latent", [(60, 16)])
    _, d_loss, wanted = gradients_of(problem.loss, problem.inputs)
    index = problem.inputs.pop("index")
    problem.q, problem.inputs["index_q"] = (
        one.transpose(0, 1).contiguous().transpose(0, 1) for one in (problem.q, problem.inputs["index_q"])
    )
    found = gradients_of(lambda **inputs: problem.loss(index=index, **inputs), problem.inputs, d_loss)[2]
    assert all(same_bits(found[name], wanted[name]) for name in found)


def test_a_call_of_one_pass_replays_at_other_lengths(gpu):
    problem = Problem("latent", [(600, 200), (900, 100)])
    d_loss = [torch.randn(301)]
    graph, (_, _, got) = captured(lambda: gradients_of(problem.loss, problem.inputs, d_loss))
    problem.batch[1].copy_(ints(900, 250))
    graph.replay()
    assert all(map(same_bits, got.values(), gradients_of(problem.loss, problem.inputs, d_loss)[2].values()))
