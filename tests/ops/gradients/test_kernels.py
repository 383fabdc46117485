"""The kernels for the gradients of listed keys: Triton's, and Hopper's own for latents."""

import math

import pytest
import torch

import keysieve as ks
from keysieve import reference
from keysieve.kernels.common import attention_bwd as runs
from keysieve.kernels.portable.attention_bwd import fixed_point as passes
from keysieve.kernels.sm90.attention_bwd import key_table, plan
from tests.helpers import batch_of, same_bits, withhold
from tests.ops.gradients.problems import (
    assert_as_in_torch,
    assert_same_gradients,
    gradients_of,
    in_passes_of,
    odd_slots,
    randoms,
)

pytestmark = pytest.mark.usefixtures("on_the_kernels")


@pytest.fixture(params=["triton", "atomic", "smem"])
def language(request, monkeypatch):
    """The last two are Hopper's ways of adding to the keys. More than 64 heads always add in L2."""
    if request.param == "triton":
        withhold(monkeypatch, "sm90", "torch")
    else:
        withhold(monkeypatch, "portable", "torch")
        plan_for, in_smem = plan.plan_for, request.param == "smem"

        def forced(*sizes):
            own = plan_for(*sizes)
            return own._replace(least_for_smem=int(in_smem and own.least_for_smem > 0))

        monkeypatch.setattr(plan, "plan_for", forced)
    return request.param


@pytest.mark.parametrize(("dim", "heads", "k"), [(576, 3, 70), (512, 70, 5)])
def test_latents_with_a_second_source_and_sinks(tuned, language, dim, heads, k):
    """Slot 20 is outside the first cache, and must not be taken for the second's first."""
    slots, recent = odd_slots(3, k, 20), odd_slots(3, 4, 7).long()
    recent[0, 0] = 2**32 + 1

    def sources(keys, window):
        return [(ks.LatentCache(keys), slots.to(keys.device)), (ks.LatentCache(window), recent.to(keys.device))]

    def ours(q, rope, sinks, **caches):
        first, extra = sources(**caches)
        return ks.sparse_attention(q, *first, scale=0.05, q_rope=rope, sinks=sinks, extra=extra)

    shapes = {"q": (3, heads, dim - 64), "rope": (3, heads, 64), "keys": (4, 5, dim), "window": (7, 1, dim)}
    assert_same_gradients(
        ours,
        lambda q, rope, sinks, **caches: reference.sparse_attention(
            torch.cat([q, rope], 2), sources(**caches), 0.05, sinks
        ),
        randoms(tuned, **shapes, sinks=heads),
    )


def on_latents(slots):
    return lambda q, keys: ks.sparse_attention(q, ks.LatentCache(keys), slots, scale=0.05)


def assert_latents_as_defined(device, slots, heads, dim, count):
    assert_same_gradients(
        on_latents(slots),
        lambda q, keys: reference.sparse_attention(q, [(ks.LatentCache(keys), slots.cpu())], 0.05),
        randoms(device, q=(len(slots), heads, dim), keys=(count // 5, 5, dim)),
    )


@pytest.mark.parametrize(("dim", "heads"), [(576, 64), (576, 128), (512, 24), (576, 9), (512, 90)])
@pytest.mark.memcheck
def test_lists_that_go_round_hoppers_pipeline(tuned, monkeypatch, dim, heads):
    """Whole tiles are dead at the start, in the middle and at the end, and the last pass has one row.

    A block takes several rows, of which one is empty.
    """
    withhold(monkeypatch, "portable", "torch")
    plan_for = plan.plan_for
    monkeypatch.setattr(plan, "plan_for", lambda *sizes: plan_for(*sizes[:-1], 1))
    in_passes_of(3, monkeypatch)
    slots = odd_slots(4, 8 * 64 + 3, 150)
    slots[0, :64], slots[0, 128:256], slots[2, 100:], slots[3, 64:] = -1, 150, -1, -1
    assert_latents_as_defined(tuned, slots, heads, dim, 150)


@pytest.mark.parametrize(("dim", "heads"), [(576, 16), (512, 40)])
@pytest.mark.memcheck
def test_rows_that_add_in_shared_memory_beside_rows_that_add_in_l2(tuned, monkeypatch, dim, heads):
    """Of four ranges, one is never listed and the last is short. Row 0 has a few keys in each of the others."""
    edges = torch.tensor([0, plan.RANGE - 1, plan.RANGE, 2 * plan.RANGE - 1, 3 * plan.RANGE, 3 * plan.RANGE + 9])
    slots = torch.randint(2 * plan.RANGE, (3, 201), dtype=torch.int32)
    slots[0, 6:], slots[:, :6], slots[2, 20] = -1, edges, edges[-1] + 1
    assert_latents_as_defined(tuned, slots, heads, dim, 3 * plan.RANGE + 10)


@pytest.mark.parametrize(("heads", "count"), [(16, 3000), (32, 30000), (64, 3000), (128, 3000), (8, 400000)])
def test_many_rows_of_any_length(hopper, monkeypatch, heads, count):
    """The last cache has too many ranges to sort by."""
    slots = torch.randint(count, (2100, 700), dtype=torch.int32)
    slots.masked_fill_(torch.rand(slots.shape) < torch.rand(len(slots), 1), -1)
    inputs = randoms(hopper, q=(len(slots), heads, 576), keys=(count, 1, 576))
    assert_as_in_torch(monkeypatch, on_latents(slots), inputs)


@pytest.mark.parametrize("room", [100, 12], ids=["whole", "listed"])
@pytest.mark.parametrize(
    ("format", "dim", "beside"),
    [("bf16", 576, False), ("fp8_v32", 576, False), ("fp8_v4", 512, True), ("e4m3", 512, False), ("bf16", 512, True)],
)
def test_frozen_caches_stay_on_hoppers_kernels(tuned, monkeypatch, format, dim, beside, room):
    """Alone, or beside a trained window. Three rows list more keys than the smaller room has."""
    withhold(monkeypatch, "portable", "torch")
    monkeypatch.setattr(key_table, "_ROOM", room)
    monkeypatch.setattr(key_table, "LEAST_ROOM", room)
    cache = ks.LatentCache.empty(10, 4, None if "fp8" in format else dim, format=format)
    cache.write(torch.arange(40), torch.randn(40, dim))
    slots, recent = odd_slots(4, 9, 40), odd_slots(4, 4, 7)

    def attend(q, window=None):
        return ks.sparse_attention(
            q, cache, slots, scale=0.05, extra=(ks.LatentCache(window), recent) if beside else None
        )

    assert_as_in_torch(monkeypatch, attend, randoms(tuned, q=(4, 3, dim), **{"window": (7, 1, dim)} if beside else {}))


def test_strided_and_broadcast_tensors(tuned, language, monkeypatch):
    """`sum` gives the results gradients with no strides."""
    slots = odd_slots(3, 18, 12).T.contiguous().T[:, ::2]

    def attend(q, keys):
        out, lse = on_latents(slots)(q.transpose(0, 1)[..., 1:577], keys[:, 1:, 3:579])
        return out.sum(), lse.sum()

    assert_as_in_torch(monkeypatch, attend, randoms(tuned, q=(3, 3, 579), keys=(3, 5, 581)))


def test_empty_lists(tuned, language):
    inputs = randoms(tuned, q=(2, 3, 576), keys=(3, 1, 576))
    found = gradients_of(on_latents(torch.zeros(2, 0, dtype=torch.int32)), inputs)[2]
    assert all(torch.equal(found[name], torch.zeros_like(inputs[name])) for name in inputs)


def test_pools_with_a_tail(tuned, language, monkeypatch):
    batch, rows = batch_of([(19, 2), (3, 1)], 4)
    pools = torch.randint(5, (rows, 3))

    def attend(q, keys):
        return ks.block_attention(q, ks.LatentCache(keys), batch, pools, scale=0.05, block_size=4, tail="unfinished")

    assert_as_in_torch(monkeypatch, attend, randoms(tuned, q=(rows, 24, 512), keys=(10, 4, 512)))


@pytest.mark.parametrize("window", [5, None])
def test_windows_go_as_lists(tuned, language, monkeypatch, window):
    batch, rows = batch_of([(19, 2), (3, 1)], 4)

    def attend(q, keys):
        return ks.paged_attention(q, ks.LatentCache(keys), batch, scale=0.05, window=window)

    assert_as_in_torch(monkeypatch, attend, randoms(tuned, q=(rows + 1, 3, 512), keys=(10, 4, 512)))


def test_ranges_too_long_for_lists(tuned, monkeypatch):
    monkeypatch.setattr(runs, "LONGEST_WINDOW", 0)
    withhold(monkeypatch, "sm90", "torch")
    monkeypatch.setattr(passes.Room, "for_ranges", lambda _: (2, 11))
    batch, rows = batch_of([(19, 3)], 4)

    def attend(q, keys):
        return ks.paged_attention(q, ks.LatentCache(keys), batch, scale=0.05, window=14)

    assert_as_in_torch(monkeypatch, attend, randoms(tuned, q=(rows, 3, 512), keys=(5, 4, 512)))


@pytest.mark.parametrize("frozen", [(), ("k",), ("k", "v")], ids=str)
def test_grouped_heads_in_several_passes(tuned, monkeypatch, frozen):
    in_passes_of(2, monkeypatch)
    slots, given = odd_slots(3, 9, 12), randoms(tuned, q=(3, 6, 24), k=(3, 4, 2, 24), v=(3, 4, 2, 72))
    given = {name: one.half() for name, one in given.items()}

    def cache(q, **kv):
        return ks.KVCache(**{name: kv.get(name, given[name]).to(q) for name in "kv"})

    assert_same_gradients(
        lambda q, **kv: ks.sparse_attention(q, cache(q, **kv), slots, scale=0.2),
        lambda q, **kv: reference.sparse_attention(q, [(cache(q, **kv), slots.cpu())], 0.2),
        {name: one for name, one in given.items() if name not in frozen},
    )


def test_each_kv_heads_own_blocks(tuned, monkeypatch):
    batch, rows = batch_of([(19, 2), (3, 1)], 4)
    inputs, blocks = randoms(tuned, q=(rows, 4, 64), k=(10, 4, 2, 64), v=(10, 4, 2, 64)), torch.randint(5, (rows, 2, 3))

    def attend(q, k, v):
        return ks.block_attention(q, ks.KVCache(k, v), batch, blocks, scale=0.1, block_size=4)

    assert_as_in_torch(monkeypatch, attend, inputs)


def test_each_key_is_as_exact_however_small_its_gradient(tuned, language):
    """Each row has keys of its own. Powers of two scale a gradient and change none of its digits."""
    inputs, attend = randoms(tuned, q=(3, 3, 576), keys=(12, 1, 576)), on_latents(torch.arange(12).int().view(3, 4))
    _, (d_out, d_lse), wanted = gradients_of(attend, inputs)
    factors = 2.0 ** torch.tensor([[-70.0], [0], [70]])
    got = gradients_of(attend, inputs, [d_out * factors[..., None], d_lse * factors])[2]
    assert torch.equal(got["keys"].view(3, -1) / factors, wanted["keys"].view(3, -1).float())


@pytest.mark.parametrize(("heads", "head"), [(70, 0), (70, 69), (60, 0), (60, 59)])
def test_each_keys_unit_follows_its_own_weight_in_any_head(tuned, language, heads, head):
    """Only one head has a gradient, and it weighs each of a tile's keys in turn about half as much as the last."""
    inputs, order = randoms(tuned, q=(1, heads, 512), keys=(64, 1, 512)), torch.randperm(64)
    inputs["q"][0, head], inputs["keys"][:, 0, 0] = 0, -order
    inputs["q"][0, head, 0] = 12
    d_out, slots = torch.zeros(1, heads, 512), torch.arange(64).int()[None]
    d_out[0, head, 1] = 1
    got = gradients_of(on_latents(slots), inputs, [d_out, torch.zeros(1, heads)])[2]["keys"][:, 0, 1]
    torch.testing.assert_close(got.float(), (-0.6 * order).softmax(0), rtol=2**-7, atol=0)


def test_the_order_of_the_rows_changes_no_bit(tuned, language):
    rows = 5 if tuned == "emulated" else 2048
    inputs, slots = randoms(tuned, q=(rows, 3, 576), keys=(9, 1, 576)), torch.randint(9, (rows, 6)).int()
    _, d_results, first = gradients_of(on_latents(slots), inputs)
    flipped = on_latents(slots.flip(0)), inputs | {"q": inputs["q"].flip(0)}, [d.flip(0) for d in d_results]
    assert same_bits(first["keys"], gradients_of(*flipped)[2]["keys"])


@pytest.mark.parametrize("heads", [64, 128])
def test_a_full_sum_does_not_overflow(tuned, language, heads):
    """With queries of 0, each row adds to the one key as much as its bound allows."""
    rows, most = 4 if tuned == "emulated" else 2048, 2 - 2**-7
    inputs = {"q": torch.zeros(rows, heads, 576).bfloat16(), "keys": torch.zeros(1, 1, 576).bfloat16()}
    d_results = [torch.full((rows, heads, 512), most), torch.zeros(rows, heads)]
    found = gradients_of(on_latents(torch.zeros(rows, 1).int()), inputs, d_results)[2]
    assert found["keys"].flatten().tolist() == [heads * rows * most] * 512 + [0] * 64


def test_nan_reaches_the_keys_of_its_row_and_no_others(tuned, language):
    inputs, d_out = randoms(tuned, q=(3, 3, 576), keys=(6, 1, 576)), torch.randn(3, 3, 512)
    d_out[1, 0, 0] = inputs["q"][2] = inputs["keys"][0] = math.nan
    attend = on_latents(torch.tensor([[1, 2], [3, 4], [-1, 6]]).int())
    found = gradients_of(attend, inputs, [d_out, torch.zeros(3, 3)])[2]
    assert found["q"].isnan().flatten(1).any(1).tolist() == [False, True, False]
    assert found["keys"].isnan().flatten(1).any(1).tolist() == [False, False, False, True, True, False]
