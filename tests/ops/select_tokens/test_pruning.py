"""Pruned selection: its bound against the tensor cores' arithmetic, and its results against the full scores."""

import contextlib
import math
import random
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import keysieve as ks
from keysieve import reference
from keysieve.kernels.sm90.fused_select import plan as fused
from keysieve.kernels.sm90.pruning import launch, plan
from keysieve.testing.trace_file import index_of, load_trace
from tests.helpers import FP8, REAL_LAYER, assert_same_selection, batch_of, captured, replan, scratch_at, write_anywhere
from tests.ops.select_tokens import tensor_cores
from tests.ops.select_tokens.test_sm90 import check_selection, sampled_positions, topk_of_scores

BUFFER, LENGTH, K = 9216, 9400, 16  # a list has 1,024 entries for each of its rows
BF16 = torch.bfloat16
KINDS = [(64, "fp8_index", 64), (32, "fp8_index", 16), (20, "e4m3", 128), (64, "bf16", 1), (16, "bf16", 64)]


class Folded(Exception):
    """Ends a call once its rows have their bounds."""


@pytest.fixture
def passes(monkeypatch):
    """Prunes any row beyond BUFFER keys, and notes what each pass leaves of its bounds."""
    noted, usual = SimpleNamespace(seen=[], only_fold=False), launch.PrunedSelection._filter

    def watched(self, sizes, offset, count, buffer):
        def read(frame, operand, words):
            address = eval(operand.address.code, {"f": frame})
            return scratch_at(frame, address, 4 * count * words).view(count, -1).cpu().clone()

        def note(frame):
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return
            bounds = read(frame, self.bounds, plan.BOUND_WORDS).view(torch.int32)
            own = dict(zip(("margin", "threshold"), bounds.view(torch.float32).T[:2], strict=True))
            own |= dict(zip(("room", "promising", "listed"), bounds.T[2:5], strict=True))
            columns = read(frame, self.columns, 32 * plan.COLUMNS * self.columns.dtype.itemsize)
            own["columns"] = columns.view(self.columns.dtype).view(count, -1, 128).double()
            samples = read(frame, self._thresholds["best_samples"], self._thresholds["threshold_rank"])
            noted.seen.append(SimpleNamespace(**own, sampled=samples.view(torch.float32).amin(1)))
            if noted.only_fold:
                raise Folded

        steps = usual(self, sizes, offset, count, buffer)
        return [*steps[: 1 if noted.only_fold else None], (lambda _: note, None, None)]

    monkeypatch.setattr(launch.PrunedSelection, "_filter", watched)
    replan(monkeypatch, fused, MIN_PASSES=0, MIN_BUFFER=BUFFER, MAX_BUFFER=0)
    replan(monkeypatch, plan, MIN_KEYS=0, declines=lambda *_: None)
    return noted


def folded(passes, *inputs):
    """The bounds of a call's one pass, without selecting."""
    passes.only_fold = True
    with contextlib.suppress(Folded):
        ks.select_tokens(*inputs, K)
    (found,) = passes.seen
    return found


def as_codes(vectors):
    return (vectors * 448 / vectors.abs().amax(-1, keepdim=True)).to(FP8)


def like_trained(rows, heads, noise=0.02):
    """Heads near a few directions, and neighbouring rows that agree."""
    directions = torch.randn(5, 128)[torch.randint(5, (heads,))] * torch.randn(heads, 1).sign()
    q = as_codes(directions + noise * torch.randn(rows, heads, 128))
    return q, (torch.rand(heads) - 0.1 + 0.05 * torch.randn(rows, heads)) / 448


def in_bf16(codes):
    """With all of its bits in use."""
    return (codes.float() * (1 + torch.randn(codes.shape) / 64)).to(BF16)


def put(cache, pages, codes, scales):
    """A request's first keys, as they are stored."""
    slots = reference.slots_of(pages, cache.page_size, torch.arange(len(codes)))
    flat, at = cache.buffer.flatten(1), (slots // cache.page_size, slots % cache.page_size)
    flat[:, : 128 * cache.page_size].unflatten(1, (-1, 128))[at] = codes.view(torch.uint8)
    flat[:, 128 * cache.page_size :].view(torch.float32)[at] = scales


def problem(requests, heads, page_size=64, format="fp8_index", **options):
    batch, rows = batch_of(requests, page_size, max_queries=max(99, *(new for _, new in requests)), **options)
    cache = ks.IndexCache.empty(batch.page_table.numel(), page_size, format=format)
    for pages, (length, _) in zip(batch.page_table, requests, strict=True):
        keys = (torch.randn(length, 128) + torch.eye(128)[0]) * torch.rand(length, 1) ** 4
        write_anywhere(cache, reference.slots_of(pages, page_size, torch.arange(length)), keys)
    q, weights = like_trained(rows, heads)
    return in_bf16(q) if format == "bf16" else q, weights, cache, batch


def lists_of(passes):
    """The length of each list that was used, by its first row."""
    listed, room = (torch.cat([getattr(one, name) for one in passes.seen]).tolist() for name in ("listed", "room"))
    return {row: count for row, count in enumerate(listed) if 0 < count <= room[row]}


def losing_most(count):
    """With itself, each MMA has 31 products just under the last bit that the first product leaves."""
    vectors = torch.full((count, 128), 2.75)
    vectors[:, 0] = 256
    return vectors.to(FP8)


def heads_of(kind, heads):
    q, weights = (one[0] for one in like_trained(1, heads, 0.0 if kind == "parallel" else 0.3))
    if kind == "parallel":
        return q, weights.abs()
    if kind == "truncated":  # the first head gains what the second loses, and the columns are too small to do either
        q = losing_most(heads).float()
        q[0, 1:], weights = -q[0, 1:], torch.zeros(heads)
        weights[:2] = torch.tensor([1.0, -0.5])
        return q.to(FP8), weights
    if kind == "subnormal":
        return (torch.randn(heads, 128) / 200).to(FP8), torch.randn(heads)
    if kind == "one too many":
        return (448 * torch.eye(heads, 128)).to(FP8), (1 + torch.rand(heads) / 99) * (
            torch.arange(heads) < plan.COLUMNS - 1
        )
    if kind == "uneven":
        return (q.float() * 2.0 ** -torch.randint(14, (heads, 1))).to(FP8), weights * 2.0 ** torch.randint(
            -30, 30, (heads,)
        )
    return (as_codes(torch.randn(heads, 128)), torch.randn(heads)) if kind == "random" else (q, weights)


def sides(q, weights, columns, keys, products):
    x = products(columns, keys)
    return weights @ products(q, keys).relu(), x[:-2].abs().sum(0) + x[-2:].sum(0)


def worst_keys(q, weights, columns):
    """Gradient ascent on what the margin must cover, and the vectors that lose most in the tensor cores."""
    keys = torch.cat([q[:8], -q[:8], torch.randn(16, 128, dtype=q.dtype)])
    for _ in range(12):
        keys = torch.nn.functional.normalize(keys).requires_grad_()
        score, bound = sides(q, weights, columns, keys, lambda a, b: a @ b.T)
        keys = keys.detach() + torch.nn.functional.normalize(*torch.autograd.grad((score - bound).sum(), keys))
    keys = [as_codes(keys).double(), (keys / 20).to(FP8).double(), losing_most(1).double(), q[:4]]
    return torch.cat([*keys, -torch.cat(keys[2:])])


def margins_used(passes, q, weights, cache, batch):
    """For each row, the share of its margin that its worst key needs."""
    with mock.patch.object(plan, "ALIKE_PERCENT", 0):
        found, used = folded(passes, q, weights, cache, batch), []
    products = tensor_cores.products if q.dtype == FP8 else lambda a, b: a @ b.T
    assert found.room.all()
    with torch.device("cpu"):
        for row in range(len(q)):
            unit = 2.0 ** (found.sampled[row] / found.threshold[row]).log2().round().item()
            assert found.threshold[row] * unit < found.sampled[row]
            own = q[row].cpu().double(), weights[row].cpu().double() / unit, found.columns[row]
            keys = worst_keys(*own)
            score, bound = sides(*own, keys, products)
            used.append(((score - bound) / (found.margin[row] * keys.norm(dim=1))).nan_to_num().max())
    return used


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("heads", [16, 32, 64])
def test_the_margin_covers_the_worst_keys_and_is_not_much_larger(tuned, passes, heads, seed):
    torch.manual_seed(seed)
    kinds = ["trained", "random", "parallel", "truncated", "subnormal", "one too many", "uneven"]
    q, weights, cache, batch = problem([(LENGTH, len(kinds))], heads)
    for row, kind in enumerate(kinds):
        q[row], weights[row] = heads_of(kind, heads)
    used = dict(zip(kinds, margins_used(passes, q, weights, cache, batch), strict=True))
    assert max(used.values()) <= 1, used
    assert used["one too many"] > 0.5
    assert used["truncated"] > 0.35


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("heads", [21, 64])
def test_so_it_does_for_bf16_heads_of_any_sizes(tuned, passes, heads, seed):
    torch.manual_seed(seed)
    kinds = ["trained", "random", "parallel", "subnormal", "one too many", "uneven"]
    q, weights, cache, batch = problem([(LENGTH, len(kinds))], heads, format="bf16")
    for row, kind in enumerate(kinds):
        codes, own = heads_of(kind, heads)
        sizes = 1.7 ** torch.randint(-24, 24, (heads,))
        q[row], weights[row] = in_bf16(codes) * sizes[:, None], own / sizes
    used = dict(zip(kinds, margins_used(passes, q, weights, cache, batch), strict=True))
    assert max(used.values()) <= 1, used
    assert used["one too many"] > 0.5


def test_the_tensor_cores_lose_next_to_nothing_in_bf16(tuned):
    vectors = torch.cat([torch.randn(60, 128) ** 5, 1 - (1 - 2.0**-12) * (torch.arange(128) > 0).expand(4, -1).float()])
    cache, batch = (
        ks.IndexCache(vectors.to(BF16)[None]),
        ks.Batch(torch.zeros(1, 1).int(), torch.tensor([127]), visible=torch.full((64,), 64)),
    )
    got = ks.index_scores(cache.buffer[0, :, None].expand(-1, 32, -1), torch.eye(32)[:1].expand(64, -1), cache, batch)
    wide = cache.buffer[0].double()
    assert ((got - (wide @ wide.T).relu()).abs() <= 2**-13 * wide.norm(dim=1)[:, None] * wide.norm(dim=1)).all()


def test_the_tensor_cores_lose_no_more_than_the_margin_allows(tuned):
    vectors = torch.cat([as_codes(torch.randn(40, 128) ** 3), (torch.randn(20, 128) / 99).to(FP8), losing_most(4)])
    cache, batch = (
        ks.IndexCache.empty(1),
        ks.Batch(torch.zeros(1, 1).int(), torch.tensor([64]), visible=torch.full((64,), 64)),
    )
    put(cache, batch.page_table[0], vectors, torch.ones(64))
    got = ks.index_scores(vectors[:, None].expand(-1, 32, -1), torch.eye(32)[:1].expand(64, -1), cache, batch)
    wide = vectors.double()
    steps, norms = wide.unflatten(1, (-1, tensor_cores.STEP)), wide.norm(dim=1).clamp(min=0.5)
    before = (steps.square().sum(2).cumsum(1) - steps.square().sum(2)).sqrt()
    largest = torch.maximum(before, steps.abs().amax(2)).clamp(min=0.5)
    assert ((got - (wide @ wide.T).relu()).abs() <= 2**-13 * (33 * largest.sum(1) + 4 * norms)[:, None] * norms).all()
    assert got[-1, -1] == tensor_cores.products(vectors[-1:], vectors[-1:]) or not got.is_cuda  # emulated exactly


@pytest.mark.parametrize(
    ("heads", "page_size", "format"),
    [(32, 64, "fp8_index"), (64, 128, "fp8_index"), (16, 16, "e4m3"), (24, 1, "bf16"), (64, 64, "bf16")],
)
def test_rows_with_and_without_lists_select_the_topk_of_their_scores(tuned, passes, heads, page_size, format):
    q, weights, cache, batch = problem([(200, 3), (LENGTH, 42)], heads, page_size, format)
    weights[3 + 9] = 0
    check_selection(q, weights, cache, batch, K, scores=True)
    each, lists = 4 if heads > 32 else 8, lists_of(passes)
    assert list(lists) == [row for row in range(3, 43, each) if row != 3 + 8]
    assert max(lists.values()) < LENGTH / 3
    (found,), slots = passes.seen, reference.slots_of(batch.page_table[1], page_size, torch.arange(LENGTH))
    keys = cache.read(slots).cpu().double()  # with their scales
    for first, count in lists.items():
        rows, x = slice(first, first + each), found.columns[first : first + each] @ keys.T
        sums, margins = x[:, :-2].abs().sum(1) + x[:, -2:].sum(1), found.margin[rows, None] * keys.norm(dim=1)
        least, most = ((sums + n * margins >= found.threshold[rows, None]).any(0).sum() for n in (0.97, 1.04))
        assert least <= count <= most + -LENGTH % 64  # tiles are whole


def test_any_scale_a_nan_a_missing_page_and_ties_change_nothing(tuned, passes):
    q, weights, cache, batch = problem([(LENGTH, 56)], 32)
    codes, scales = as_codes(torch.randn(LENGTH, 128)), torch.rand(LENGTH) ** 4 / 100
    codes[5000:7000], scales[5000:7000] = codes[:50].repeat(40, 1), scales[:50].repeat(40)
    odd = torch.ones(LENGTH, dtype=torch.bool).index_fill_(0, sampled_positions(LENGTH), False).nonzero()[:400, 0]
    scales[odd[:300]] = torch.tensor([-1e3, 0.0, -0.0, math.nan, 1e-42, -math.inf]).repeat(50)
    scales[odd[300:304]] = torch.tensor([math.inf, 3e38, math.inf, 1.0])
    codes.view(torch.uint8)[odd[303:], 77] = 0x7F
    put(cache, batch.page_table[0], codes, scales)
    batch.page_table[0, 9] = -1
    weights[24:32] *= torch.tensor([1e-12, 1e12]).repeat(4)[:, None]
    weights[:8, :8] *= -3
    weights[8:16] = -weights[8:16].abs()
    check_selection(q, weights, cache, batch, K, scores=True)
    assert {0, 16, 24} <= lists_of(passes).keys()


def test_bf16_keys_that_overflow_or_underflow_change_nothing(tuned, passes):
    q, weights, cache, batch = problem([(LENGTH, 40)], 32, format="bf16")
    odd = torch.ones(LENGTH, dtype=torch.bool).index_fill_(0, sampled_positions(LENGTH), False).nonzero()[:400, 0]
    keys = torch.randn(400, 128) * torch.tensor([1e-39, 1e-30, 0.0, 1e-20]).repeat(100)[:, None]
    keys[:12] = torch.randn(12, 128) * torch.tensor([1e37, 1e30, 2.0**26]).repeat(4)[:, None]
    keys[12:18, 5] = torch.tensor([math.inf, -math.inf, math.nan]).repeat(2)
    cache.write(reference.slots_of(batch.page_table[0], 64, odd), keys)
    batch.page_table[0, 9] = -1
    weights[:8], weights[8:16] = weights[:8].abs(), -weights[8:16].abs()
    q[16:24] *= 2.0**-45
    check_selection(q, weights, cache, batch, K, scores=True)
    assert {0, 24, 32} <= lists_of(passes).keys()


@pytest.mark.parametrize("spoil", [math.nan, math.inf, 1e12])
def test_a_bf16_head_beyond_the_safe_range_leaves_its_row_without_a_bound(tuned, passes, spoil):
    q, weights, cache, batch = problem([(LENGTH, 3)], 32, format="bf16")
    q[1:, 5, 5], weights[2, 5] = spoil, 0.0
    assert folded(passes, q, weights, cache, batch).room.bool().tolist() == [True, False, False]


@pytest.mark.parametrize("spoil", [math.nan, math.inf, 1e30, 1e-30, 0.0])
def test_a_row_beyond_the_safe_range_gets_no_bound(tuned, passes, spoil):
    q, weights, cache, batch = problem([(LENGTH, 3)], 32)
    weights[1] *= spoil
    q.view(torch.uint8)[2, 5, 5] = 0x7F
    assert folded(passes, q, weights, cache, batch).room.bool().tolist() == [True, False, False]


@pytest.mark.parametrize("tried", [False, True])
def test_random_rows_are_not_worth_a_bound(tuned, passes, monkeypatch, tried):
    replan(monkeypatch, plan, ALIKE_PERCENT=0 if tried else plan.ALIKE_PERCENT)
    q, weights, cache, batch = problem([(LENGTH, 8)], 64)
    put(cache, batch.page_table[0], as_codes(torch.randn(LENGTH, 128)), torch.ones(LENGTH))
    q[:4], weights[:4] = as_codes(torch.randn(4, 64, 128)), torch.randn(4, 64)
    found = folded(passes, q, weights, cache, batch)
    assert found.promising.tolist() == [0] * 4 + [1] * 4
    assert found.room.bool().tolist() == [tried] * 4 + [True] * 4


def test_a_list_that_overflows_leaves_its_rows_to_the_full_scorer(tuned, passes, monkeypatch):
    replan(monkeypatch, plan, list_room=lambda *_: 64)
    check_selection(*problem([(LENGTH, 32)], 32), K)
    assert not lists_of(passes)
    assert passes.seen[0].listed[::8].min() > 64


@pytest.mark.parametrize(
    ("heads", "k", "format"),
    [(64, 2048, "fp8_index"), (32, 512, "fp8_index"), (16, 4096, "fp8_index"), (48, 2048, "bf16"), (32, 512, "bf16")],
)
@pytest.mark.large
def test_a_long_mixed_batch_in_several_passes_and_in_a_graph(hopper, passes, monkeypatch, heads, k, format):
    replan(monkeypatch, fused, MIN_BUFFER=48 << 10)
    inputs = problem([(300_000, 700), (70_000, 1), (3000, 300), (49_300, 333)], heads, format=format)
    check_selection(*inputs, k, scores=True, scratch_bytes=100 << 20)
    assert len(passes.seen) == 3
    assert len(lists_of(passes)) > 50
    graph, got = captured(lambda: ks.select_tokens(*inputs, k))
    for length in (100_000, 700, 200_001):
        inputs[3].lengths[0] = length
        graph.replay()
        assert_same_selection(got, topk_of_scores(*inputs, k))


@pytest.mark.parametrize("seed", range(24))
def test_random_calls_select_the_topk_of_their_scores(hopper, passes, monkeypatch, seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    replan(monkeypatch, fused, MIN_BUFFER=32 << 10)
    heads, format, page_size = KINDS[seed % len(KINDS)]
    requests = [(rng.randint(40_000, 150_000), rng.randint(64, 200)), (rng.randint(9, 50_000), rng.randint(0, 9))]
    q, weights, cache, batch = problem(rng.sample(requests, 2), heads, page_size, format)
    weights *= 10.0 ** torch.randint(-6, 6, (len(q), 1))
    weights[:, : rng.choice([0, 2, heads // 2])] *= -1
    check_selection(q, weights, cache, batch, rng.choice([1, 77, 512, 2048]), scores=True)
    assert any(one.room.any() for one in passes.seen)


def test_packed_sequences_are_pruned_as_in_training(hopper, passes, monkeypatch):
    replan(monkeypatch, fused, MIN_BUFFER=32 << 10)
    keys = (torch.randn(100_000, 1, 128) + torch.eye(128)[0]) * torch.rand(100_000, 1, 1) ** 4
    queries, (q, weights) = torch.arange(59_800, 60_100), like_trained(300, 32)
    batch = ks.Batch.packed(torch.tensor([0, 99, 60_000, 100_000]), queries=queries)
    inputs = in_bf16(q), weights, ks.IndexCache(keys.to(BF16)), batch
    got = ks.select_tokens(*inputs, 512, return_scores=True)
    assert len(lists_of(passes)) > 20
    replan(monkeypatch, plan, declines=lambda *_: "it is left out")
    assert_same_selection(got, ks.select_tokens(*inputs, 512, return_scores=True))


@pytest.mark.skipif(not REAL_LAYER, reason="set KEYSIEVE_TEST_TRACE to the SmolLM2 layer's file")
@pytest.mark.large
def test_the_real_layer_is_pruned(hopper, passes, monkeypatch):
    replan(monkeypatch, fused, MIN_BUFFER=32 << 10)
    q, weights, cache, batch = index_of(load_trace(Path(REAL_LAYER), torch.device("cuda")))
    check_selection(q, weights, cache, ks.Batch(batch.page_table.repeat(1, 16), 16 * batch.lengths), 2048, scores=True)
    assert len(lists_of(passes)) > 24
