"""The kernels for the gradients of grouped-query attention over blocks and ranges."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from keysieve.kernels.portable.attention_bwd import block as launch
from keysieve.kernels.portable.attention_bwd import block_schedule as items
from keysieve.runtime import device as devices
from tests.helpers import batch_of, captured, ints, same_bits, withhold
from tests.ops.gradients.problems import assert_as_in_torch, assert_same_gradients, by_rows, gradients_of, randoms


@pytest.fixture(autouse=True)
def _by_block(on_the_kernels, monkeypatch):
    withhold(monkeypatch, "portable", "torch")


@pytest.fixture
def _in_pieces(monkeypatch):
    """Items end within a row, their sums are added a few at a time, and the last pass is short."""
    monkeypatch.setattr(items, "_MOST_TILE_ROWS", 7)
    monkeypatch.setattr(items, "_FEW_TILES", 0)
    monkeypatch.setattr(launch, "_VALUES", 1 << 14)
    monkeypatch.setattr(launch, "_MOST_PICKS", 2 * 4 * 3)


@pytest.fixture(params=[(24, 8), (128, 128)], ids=["triton", "sm90"])
def dims(request):
    """Of the keys and the values. Hopper's own kernels take the second, for ranges and for blocks of 128."""
    return request.param


def problem(device, dims, group=3, **options):
    """Two requests share a page, one has a page outside the cache, one is empty, and the last row is padding."""
    batch, rows = batch_of([(150, 3), (0, 0), (2, 2), (40, 1)], 10, **options)
    batch.page_table[3, 0], batch.page_table[3, 1] = batch.page_table[0, 0], 99
    inputs = randoms(
        device, q=(rows + 1, 2 * group, dims[0]), k=(60, 10, 2, dims[0]), v=(60, 10, 2, dims[1]), sinks=2 * group
    )
    found = [(batch.page_table[request].cpu(), seen) for request, seen in reference.rows_of(batch, rows + 1, 10)]
    return batch, found, inputs


def assert_ranges_as_defined(device, dims, window, **options):
    batch, rows, inputs = problem(device, dims, **options)

    def definition(q, sinks, **kv):
        own = ks.KVCache(**kv)
        return by_rows(lambda n: reference.attend_window(q[n], own, *rows[n], window or 999, 0.1, sinks), len(q))

    assert_same_gradients(
        lambda q, sinks, **kv: ks.paged_attention(q, ks.KVCache(**kv), batch, scale=0.1, window=window, sinks=sinks),
        definition,
        inputs,
    )


@pytest.mark.memcheck
def test_ranges_whose_lines_fill_several_tiles(tuned, dims):
    assert_ranges_as_defined(tuned, dims, None, group=50)


@pytest.mark.usefixtures("_in_pieces")
def test_windows_that_end_and_begin_at_a_tiles_edge(tuned, dims):
    """The first three rows see 128 to 129 keys, from key 127 on or not, in no order."""
    assert_ranges_as_defined(tuned, dims, 2, visible=ints(130, 128, 129, 2, 0, 21, 5))


@pytest.mark.usefixtures("_in_pieces")
@pytest.mark.parametrize(
    ("block_size", "shared", "tail", "group", "dims"),
    [
        (35, False, None, 3, (24, 8)),
        (140, True, "own", 3, (24, 8)),
        (32, False, "unfinished", 1, (24, 8)),
        (128, True, "own", 3, (128, 128)),
        (128, False, None, 3, (128, 128)),
    ],
    ids=str,
)
@pytest.mark.memcheck
def test_blocks(tuned, block_size, shared, tail, group, dims):
    batch, rows, inputs = problem(tuned, dims, group)
    blocks = torch.randint(-1, 150 // block_size + 2, (len(rows), 1 if shared else 2, 3))
    blocks[0, 0], blocks[5, 0, 0] = torch.tensor([2**62, 0, 0]), 0
    given, every = blocks[:, 0] if shared else blocks, blocks.cpu().expand(-1, 2, -1)

    def ours(q, sinks, **kv):
        options = {"block_size": block_size, "tail": tail, "sinks": sinks}
        return ks.block_attention(q, ks.KVCache(**kv), batch, given, scale=0.1, **options)

    def definition(q, sinks, **kv):
        own, more = ks.KVCache(**kv), (block_size, 0.1, sinks, tail)
        return by_rows(lambda n: reference.attend_blocks(q[n], own, *rows[n], every[n], *more), len(q))

    assert_same_gradients(ours, definition, inputs)


@pytest.mark.parametrize("language", ["triton", "sm90"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
@pytest.mark.memcheck
def test_minimax_m3s_shape_round_hoppers_pipeline(tuned, monkeypatch, dtype, language):
    """Most rows see all of block 0, so their tiles need no mask."""
    if language == "triton":
        withhold(monkeypatch, "sm90", "portable", "torch")
    rows, length = (18, 140) if tuned == "emulated" else (4500, 9000)
    pages, kv_heads = -(-length // 128), 1 if tuned == "emulated" else 4
    inputs = randoms(tuned, q=(rows, 16 * kv_heads, 128), k=(pages, 128, kv_heads, 128), v=(pages, 128, kv_heads, 128))
    batch, blocks = ks.Batch(torch.randperm(pages)[None], ints(length)), torch.rand(rows, kv_heads, pages).argsort()

    def attend(q, k, v):
        return ks.block_attention(q, ks.KVCache(k, v), batch, blocks[..., :16], scale=0.1)

    assert_as_in_torch(monkeypatch, attend, {name: one.to(dtype) for name, one in inputs.items()})


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.memcheck
def test_ranges_round_hoppers_pipelines(tuned, monkeypatch, window):
    """On three SMs, the work tiles come in several waves, which go both ways."""
    emulated = tuned == "emulated"
    requests, kv_heads = ([(460, 26)], 1) if emulated else ([(5000, 4500), (70, 70), (3000, 1), (2100, 2100)], 4)
    batch, rows = batch_of(requests, 16)
    shape = int(batch.page_table.max()) + 1, 16, kv_heads, 128
    if emulated:
        monkeypatch.setattr(devices, "gpu_of", lambda _: devices.Gpu((9, 0), 3))

    def attend(q, k, v):
        return ks.paged_attention(q, ks.KVCache(k, v), batch, scale=0.1, window=window)

    assert_as_in_torch(monkeypatch, attend, randoms(tuned, q=(rows, 16 * kv_heads, 128), k=shape, v=shape))


@pytest.mark.parametrize("operation", ["block", "paged"])
def test_a_key_that_is_not_finite_spoils_only_the_queries_that_see_it(tuned, dims, operation):
    batch, blocks = ks.Batch(ints(0)[None], ints(5)), torch.zeros(4, 1).int()
    inputs = randoms(tuned, q=(4, 2, dims[0]), k=(1, 128, 1, dims[0]), v=(1, 128, 1, dims[1]))

    def attend(q, k, v):
        picked = [blocks] if operation == "block" else []
        return getattr(ks, f"{operation}_attention")(q, ks.KVCache(k, v), batch, *picked, scale=0.1)

    _, d_results, clean = gradients_of(attend, inputs)
    inputs["k"][0, 3, 0, 1], inputs["v"][0, 4], inputs["k"][0, 4, 0, 0] = math.nan, math.nan, math.inf
    spoiled = gradients_of(attend, inputs, d_results)[2]["q"]
    assert torch.equal(spoiled[:2], clean["q"][:2])
    assert spoiled[2:].isnan().all()


@pytest.mark.parametrize("frozen", [("k",), ("k", "v")], ids=str)
def test_strided_tensors_of_which_some_are_frozen(tuned, monkeypatch, frozen):
    """A row's heads fill two tiles, and `sum` gives the results gradients with no strides."""
    given = randoms(tuned, q=(40, 2, 131), k=(9, 1, 1, 131), v=(9, 1, 1, 260))
    given, batch = {name: one.half() for name, one in given.items()}, ks.Batch(torch.arange(9).int()[None], ints(9))

    def attend(**leaves):
        q, k, v = (given | leaves).values()
        cache, blocks = ks.KVCache(k[..., 1:], v[..., ::2]), ints(0, 0)[:, None]
        out, lse = ks.block_attention(q.transpose(0, 1)[..., 1:], cache, batch, blocks, scale=0.1)
        return out.sum(), lse.sum()

    assert_as_in_torch(monkeypatch, attend, {name: one for name, one in given.items() if name not in frozen})


def attention_over(operation, batch, blocks, dim=16):
    if operation == "paged":
        return lambda q, k: ks.paged_attention(q, ks.KVCache(k, k), batch, scale=0.2)
    size = 128 if dim == 128 else 32
    return lambda q, k: ks.block_attention(q, ks.KVCache(k, k), batch, blocks, scale=0.2, block_size=size)


@pytest.mark.parametrize("operation", ["block", "paged"])
def test_nan_stays_within_what_its_request_sees(tuned, operation, dims):
    """Slot 0 is unseen, and so is the other request's slot 3 behind the first one's length. The last row is padding."""
    table = torch.nn.functional.pad(ints(1, 2, 3, 3, 0, 0).view(2, 3), (0, 70))
    batch, dim = ks.Batch(table, ints(2, 1), ints(0, 2, 3)), dims[0]
    attend, d_results = attention_over(operation, batch, torch.zeros(4, 1).int(), dim), [torch.randn(4, 2, dim)]
    inputs, d_results = randoms(tuned, q=(4, 2, dim), k=(4, 1, 1, dim)), [*d_results, torch.randn(4, 2)]
    clean = gradients_of(attend, inputs, d_results)[2]
    inputs["q"][3] = inputs["k"][0] = d_results[0][3] = d_results[1][3] = d_results[0][1] = math.nan
    spoiled = gradients_of(attend, inputs, d_results)[2]
    assert torch.equal(spoiled["q"][[0, 2, 3]], clean["q"][[0, 2, 3]])
    assert torch.equal(spoiled["k"][[0, 3]], clean["k"][[0, 3]])
    assert not clean["q"][3].any()
    assert not clean["k"][0].any()


@pytest.mark.parametrize("operation", ["block", "paged"])
def test_rows_without_keys(tuned, operation, dims):
    attend = attention_over(operation, ks.Batch(ints(0, 1)[None], ints(0)), torch.zeros(2, 1).int(), dims[0])
    inputs = randoms(tuned, q=(2, 2, dims[0]), k=(2, 1, 1, dims[0]))
    found = gradients_of(attend, inputs)[2]
    assert all(torch.equal(found[name], torch.zeros_like(inputs[name])) for name in inputs)


@pytest.mark.parametrize("operation", ["block", "paged"])
def test_the_empty_items_of_a_graph_change_no_bit(tuned, monkeypatch, operation, dims):
    monkeypatch.setattr(items, "_MOST_TILE_ROWS", 3)
    attend = attention_over(operation, batch_of([(140, 2), (3, 1)], 4)[0], ints(0, 1, 1, 1, 0, -1).view(3, 2), dims[0])
    inputs, cut = randoms(tuned, q=(3, 2, dims[0]), k=(70, 4, 1, dims[0])), items._split
    _, d_results, trimmed = gradients_of(attend, inputs)
    if tuned == "emulated":
        monkeypatch.setattr(items, "_split", lambda *given, trim=False: cut(*given))
        found = gradients_of(attend, inputs, d_results)[2]
    else:
        graph, (_, _, found) = captured(lambda: gradients_of(attend, inputs, d_results))
        graph.replay()
    assert all(same_bits(found[name], trimmed[name]) for name in inputs)
