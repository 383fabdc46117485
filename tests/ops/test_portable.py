"""What only the portable kernels have: e4m3 in software, their division of the work, and their tilings."""

import itertools
import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from keysieve.kernels.portable.attention_fwd.latent import plan as latent_plan
from keysieve.kernels.topk import plan as topk_plan
from keysieve.runtime import device as devices
from keysieve.runtime.operation import forget
from tests.cards import CARDS
from tests.conftest import EMULATED, GPU
from tests.helpers import FP8, assert_same_selection, batch_of, filled, ints, replan, same_bits
from tests.ops.attention.test_sparse import checked, problem
from tests.ops.select_tokens.test_tokens import checked_scores, layer

pytestmark = pytest.mark.parametrize("kernels", [EMULATED[1], GPU[1]], indirect=True)


def become(monkeypatch, kernels, card, multiprocessors):
    """With so few SMs, each warp has several shares."""
    here = torch.cuda.get_device_capability() if kernels.startswith("cuda") else (9, 0)
    if here < CARDS[card].capability:
        pytest.skip(f"this GPU cannot run the code of an {card}")
    monkeypatch.setattr(
        devices, "gpu_of", lambda _: CARDS[card]._replace(multiprocessors=multiprocessors, runs_on=here)
    )
    forget()


def each_code(dim):
    """[256, dim], with one code in each row, in every place of a word and of a run."""
    codes = torch.zeros(256, dim, dtype=torch.uint8)
    codes[torch.arange(256), torch.arange(256) * 37 % dim] = torch.arange(256).to(torch.uint8)
    return codes.view(FP8)


def assert_equal(got, wanted):
    torch.testing.assert_close(got.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("card", ["A100", "L40S"])
@pytest.mark.parametrize("rows", [1, 4])
def test_every_code_scores_exactly(kernels, monkeypatch, card, rows):
    """As a key and as a query, where two heads give relu(x) - relu(-x)."""
    become(monkeypatch, kernels, card, 2)
    codes, signs = each_code(128), torch.zeros(rows, 64)
    signs[:, :2] = torch.tensor([1.0, -1.0])
    values, ones = codes.float().sum(1), signs[..., None].expand(-1, -1, 128).to(FP8)
    batch = ks.Batch(ints(0)[None], ints(0), visible=ints(*[256] * rows))
    assert_equal(ks.index_scores(ones, signs, ks.IndexCache(codes[None]), batch), values.expand(rows, -1))
    cache, batch = ks.IndexCache(ones[:1, :2]), ks.Batch(ints(0)[None], ints(0), visible=ints(*[2] * 256))
    scores = ks.index_scores(codes[:, None], torch.ones(256, 1), cache, batch)
    assert_equal(scores[:, 0] - scores[:, 1], values)


@pytest.mark.parametrize("dim", [576, 64])
def test_every_code_is_attended_to_exactly(kernels, dim):
    """In latents, where a NaN spoils the logit; and as a `KVCache`'s values, where it spoils its own dim."""
    codes = each_code(dim)[:: 1 if kernels.startswith("cuda") else 3]
    codes = torch.cat([codes.view(torch.uint8), each_code(dim)[127, None].view(torch.uint8)]).view(FP8)
    zeros = torch.zeros(len(codes), 1, 1, dim)
    cache = (
        ks.LatentCache(codes[:, None], scale=0.5)
        if dim == 576
        else ks.KVCache(zeros.to(FP8), codes[:, None, None], v_scale=0.5)
    )
    out = ks.sparse_attention(zeros[:, 0].bfloat16(), cache, torch.arange(len(codes)).int()[:, None], scale=1.0).out
    wanted = 0.5 * codes.float()
    wanted = wanted + 0 * wanted.sum(1, keepdim=True) if dim == 576 else wanted
    assert_equal(out[:, 0], wanted[:, :512])


@pytest.mark.parametrize("card", ["A100", "L40S"])
@pytest.mark.parametrize(
    ("requests", "heads", "ragged"),
    [
        (
            [(900, 1), *[(n % 70, 1) for n in range(70)]],
            16,
            False,
        ),  # a share spans groups, and a scan several warps' worth
        ([(n % 3 * 20, 1) for n in range(300)], 8, True),  # two sections
        ([(500, 2), (0, 2), (33, 2)], 64, False),  # teams of 2
        ([(300, 3), (77, 3)], 64, False),  # a warp with no row
        ([(200, 7), (90, 7)], 32, False),
        ([(40, 1), (333, 13), (700, 1), (64, 0), (65, 9)], 40, True),  # groups with several requests
        ([(260, 6)], 100, False),  # two sweeps of the heads
    ],
)
def test_any_division_of_the_work_gives_the_same_bits(kernels, monkeypatch, card, requests, heads, ragged):
    batch, rows = batch_of(requests, 32, ragged=ragged)
    q, weights, cache, _ = layer(rows, *batch.page_table.shape, heads=heads, page_size=32)
    found = []
    for multiprocessors in (1, 5):
        become(monkeypatch, kernels, card, multiprocessors)
        found.append(checked_scores(q, weights, cache, batch))
    assert same_bits(*found)


def test_selecting_marks_long_rows_and_not_the_others(kernels, monkeypatch):
    replan(monkeypatch, topk_plan, MARKED_FROM_WIDTH=9000, MARKED_FLOOR=9000)
    q, weights, cache, table = layer(3, 3, 300, heads=8, dim=64, dtype=torch.bfloat16)
    arguments = q, weights, cache, ks.Batch(table, ints(17_000, 8500, 20))
    assert "mark" in ks.explain(ks.select_tokens, *arguments, 512).kernels
    wanted = reference.topk(
        ks.index_scores(*arguments), 512, lengths=ints(17_000, 8500, 20), page_table=table, page_size=64
    )
    assert_same_selection(ks.select_tokens(*arguments, 512, return_scores=True), wanted)


@pytest.mark.parametrize("kind", ["656", "584", "576", "e4m3"])
@pytest.mark.parametrize("tile_m", [16, 32, 64])
def test_each_latent_tiling_skips_padding_anywhere(kernels, monkeypatch, kind, tile_m):
    every = latent_plan.tilings_for
    replan(monkeypatch, latent_plan, tilings_for=lambda *given: [one for one in every(*given) if one.tile_m == tile_m])
    q, cache, slots = problem(kind, 2, 70, 330)
    slots[0, :40], slots[0, 70:290], slots[1, 50:] = -1, -1, -1
    for num_splits in (1, 3):
        assert checked(q, cache, slots, num_splits=num_splits, sinks=torch.randn(70)).lse.max() < math.inf


def misplaced(cache, how):
    """A copy that starts a word off 16 bytes; or whose pages do, after the first; or whose last axis is not dense."""
    pages = cache.buffer
    word, size = 4 // pages.itemsize, pages[0].numel()
    room = torch.zeros(len(pages), size + (4 * word if how == "start" else word), dtype=pages.dtype)
    moved = (room[:, word : word + size] if how == "start" else room[:, :size]).view(pages.shape).copy_(pages)
    moved = torch.stack([pages, pages], -1)[..., 0] if how == "strided" else moved
    return type(cache)(moved, scale=cache.scale, format=cache.format)


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *itertools.product(["656", "584", "528", "576", "e4m3"], ["start", "pages"]),
        *itertools.product(["576", "e4m3"], ["strided"]),
    ],
)
def test_where_latents_lie_changes_no_bit(kernels, kind, how):
    q, cache, slots = problem(kind, 1, 8, 40)
    moved = misplaced(cache, how)
    assert same_bits(checked(q, moved, slots).out, checked(q, cache, slots).out)


@pytest.mark.parametrize("how", ["start", "pages"])
@pytest.mark.parametrize("format", ["fp8_index", "mxfp4_index", "e4m3"])
def test_where_index_keys_lie_changes_no_bit(kernels, format, how):
    q, weights, _, table = layer(2, 2, 2, heads=8)
    cache, batch = filled(ks.IndexCache.empty(int(table.max()) + 1, 64, format=format)), ks.Batch(table, ints(128, 70))
    moved = misplaced(cache, how)
    assert same_bits(checked_scores(q, weights, moved, batch), checked_scores(q, weights, cache, batch))
