"""The launch plans, as pure functions."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keysieve.attention.hopper.plan import Entries, plan_hopper
from keysieve.attention.paged.plan import Reach, plan_paged
from keysieve.attention.sparse.plan import plan_attention
from keysieve.attention.splits import PARTIALS_BYTES
from keysieve.caches.packed import LAYOUTS
from keysieve.indexer.blocks import plan as block_plan
from keysieve.indexer.scratch import scratch_width
from keysieve.indexer.tokens.gated import plan_gated
from keysieve.indexer.tokens.plan import plan_scores, rows_per_pass
from keysieve.runtime.device import Gpu
from keysieve.selection.launch import page_divider
from keysieve.selection.plan import plan_listed, plan_topk

H100 = Gpu((9, 0), 132)
GPUS = st.sampled_from([H100, Gpu((9, 0), 78), Gpu((9, 0), 132, portable=True), Gpu((8, 9), 24), Gpu((12, 0), 170)])
ROWS = st.one_of(st.integers(1, 300), st.integers(1, 100_000))
WIDTHS = st.one_of(st.integers(0, 20_000), st.integers(0, 1 << 22))


@settings(max_examples=1000)
@given(GPUS, ROWS, WIDTHS, st.integers(1, 4096), st.booleans())
def test_a_topk_plan_covers_its_shape_and_fits_its_gpu(gpu, rows, width, k, hinted):
    plan = plan_topk(gpu, rows, width, k, hinted)
    assert width <= plan.tile or 1.5 * k <= plan.survivors <= 32 * plan.threads
    assert plan.cluster == 1 or (rows * plan.cluster <= gpu.multiprocessors and not plan.hinted)
    assert plan.outliers is None or plan.outliers.floor > max(k, plan.outliers.plan.tile)
    assert plan.outliers is None or rows * width // plan.outliers.divisor < 2**31
    assert hinted or not plan.hinted
    assert plan.shared_bytes(k) <= (227 if gpu.tuned else 99) << 10
    assert gpu.tuned or (plan.cluster == 1 and not plan.dependent and not plan.outliers)


@pytest.mark.parametrize(
    ("rows", "width", "k", "strategy"),
    [
        (8192, 2048, 512, "resident, 128 threads a row"),
        (4096, 131072, 2048, "streamed, 512 threads a row"),
        (1, 131072, 2048, "streamed, clusters of 16"),
        (128, 1 << 20, 2048, "streamed, 512 threads a row, outliers in clusters of 16"),
    ],
)
def test_each_regime_gets_its_strategy(rows, width, k, strategy):
    assert plan_topk(H100, rows, width, k).describe() == strategy


@given(st.one_of(st.integers(1, 300), st.integers(1, 2**31 - 1)), st.integers(0, 2**22 - 1))
def test_the_page_divider_is_exact(page_size, position):
    multiplier, shift = page_divider(page_size)
    assert multiplier < 2**31
    for at in (position, max(position // page_size * page_size - 1, 0), 2**22 - 1):
        assert (at << 10) * multiplier >> (32 + shift) == at // page_size


@given(GPUS, ROWS, WIDTHS, st.integers(1, 200))
def test_the_order_of_the_head_sum_depends_on_the_heads_alone(gpu, rows, capacity, heads):
    plan, alone = plan_scores(gpu, rows, rows, capacity, heads, 128), plan_scores(gpu, 1, 1, 64, heads, 128)
    assert plan.head_block == alone.head_block
    assert 1 <= plan.splits <= 65535


def test_a_short_turn_over_a_long_prefix_fills_the_gpu():
    plan = plan_scores(H100, 305, 305, 80832, 64, 128)
    assert 305 // plan.rows * plan.splits >= 4 * H100.multiprocessors


@given(ROWS, WIDTHS, st.integers(17 << 20, 1 << 30))
def test_scratch_stays_within_its_limit(rows, capacity, limit):
    step = rows_per_pass(rows, capacity, 8448, limit)
    assert step >= 1
    assert step * (4 * scratch_width(capacity) + 8448 + 8) <= limit


@given(
    GPUS,
    ROWS,
    st.integers(1, 128),
    st.lists(st.integers(0, 5000), min_size=1, max_size=2),
    st.none() | st.integers(1, 99),
)
def test_attention_splits_cover_the_keys_in_bounded_memory(gpu, rows, heads, widths, wanted):
    plan = plan_attention(gpu, rows, heads, 1, 512, True, tuple(widths), wanted)
    tiles = sum(-(-width // plan.keys) for width in widths)
    assert (plan.splits - 1) * plan.steps < max(tiles, 1) <= plan.splits * plan.steps
    assert plan.splits <= (wanted or plan.splits)
    assert plan.splits == 1 or plan.rows_per_pass * plan.splits * heads * 513 * 4 <= PARTIALS_BYTES


@given(ROWS)
def test_a_batch_invariant_plan_ignores_the_rows(rows):
    many, one = (plan_attention(H100, count, 16, 1, 512, True, (2048,), None, True) for count in (rows, 1))
    assert (many.head_block, many.keys, many.steps, many.warps) == (one.head_block, one.keys, one.steps, one.warps)


@given(GPUS, ROWS, WIDTHS, st.integers(1, 9), st.integers(1, 999), st.none() | st.integers(1, 10**6))
def test_the_block_scorers_key_tile_ignores_the_batch(gpu, rows, capacity, heads, block_size, wanted):
    plan = block_plan.plan_blocks(gpu, rows, rows, heads, 128, capacity, block_size, wanted)
    alone = block_plan.plan_blocks(gpu, 1, 1, heads, 128, 64, block_size)
    assert plan.keys == alone.keys
    assert plan.lines % (16 * plan.warps) == 0
    assert 1 <= plan.splits <= max(1, min(-(-capacity // block_size), wanted or 65535, 65535))


@pytest.mark.parametrize(("rows", "capacity"), [(1, 131072), (305, 80896), (1000, 901120), (16384, 216448)])
def test_the_block_scorer_fills_the_gpu(rows, capacity):
    plan = block_plan.plan_blocks(H100, rows, rows, 1, 128, capacity, 128)
    assert -(-rows // plan.lines) * plan.splits * plan.warps >= 1.9 * 4 * H100.multiprocessors


@given(ROWS, WIDTHS, st.integers(1, 8), st.integers(1, 4096))
def test_block_scratch_stays_within_its_limit(rows, capacity, heads, k):
    step = block_plan.rows_per_pass(rows, heads, capacity, 128, k, 2 << 20)
    assert 0 < step * heads * 4 * (scratch_width(-(-capacity // 128)) + 1 + k) <= 2 << 20


REACHES = st.builds(Reach, window=st.integers(1, 1 << 22)) | st.builds(Reach, st.integers(1, 999), st.integers(0, 99))


@given(GPUS, ROWS, WIDTHS, st.integers(1, 80), REACHES, st.none() | st.integers(1, 10**6))
def test_paged_plans_bound_their_partials_and_can_ignore_the_batch(gpu, rows, capacity, group, reach, wanted):
    def plan(rows, capacity, invariant):
        return plan_paged(gpu, rows, rows, 2 * group, 2, (128, 128), capacity, 16, reach, wanted, invariant)

    free, fixed = plan(rows, capacity, False), plan(rows, capacity, True)
    assert free.splits == 1 or free.rows_per_pass * free.splits * 2 * group * 129 * 4 <= PARTIALS_BYTES
    assert free.width >= group
    assert reach.block_size is None or free.width % free.lines == 0
    assert fixed.width % fixed.lines == 0
    assert replace(fixed, rows_per_pass=1) == plan(1, 16, True)


ENTRIES = st.one_of(
    st.builds(Entries, st.integers(1, 4), st.integers(1, 4), st.just(False), st.none(), st.booleans()),
    st.sampled_from([Entries(9, 8, True, LAYOUTS[656]), Entries(8, 8, True, LAYOUTS[584]), Entries(9, 8, True)]),
)


@settings(max_examples=1000)
@given(
    st.sampled_from([H100, Gpu((9, 0), 78)]),
    ENTRIES,
    ROWS,
    st.integers(1, 130),
    WIDTHS,
    st.none() | st.integers(1, 999),
)
def test_hoppers_attention_plans_fit_and_can_ignore_the_batch(gpu, entries, rows, group, keys, wanted):
    kv_heads = 1 if entries.latent else 2

    def plan(rows, invariant):
        return plan_hopper(gpu, entries, rows, kv_heads * group, kv_heads, keys, wanted, invariant)

    free, many, one = plan(rows, False), plan(rows, True), plan(1, True)
    assert free.tiling.blocks_per_sm * (free.tiling.shared_bytes + 1024) <= 228 << 10
    assert free.cluster in (1, free.splits)
    assert free.cluster <= gpu.widest_cluster
    assert 1 <= free.splits <= (wanted or 256)
    assert (many.tiling.lines, many.splits, many.cluster) == (one.tiling.lines, one.splits, one.cluster)


@given(ROWS, st.integers(1 << 17, 1 << 22), st.integers(1, 4096), st.integers(17 << 20, 1 << 30))
def test_gated_scratch_stays_within_its_limit(rows, capacity, k, limit):
    plan = plan_gated(H100, rows, capacity, k, 8448, limit)
    if plan is None:
        assert rows_per_pass(rows, capacity, 8448, limit) == rows or limit < 8 * capacity
        return
    floats = max(plan.rows * plan.line, plan.redone * scratch_width(capacity))
    assert 4 * floats + plan.rows * (8448 + 8 * plan.rank + 12) <= limit - 2048
    assert plan.line % 4 == 0
    assert plan.line >= max(2 * plan.room, 4 + capacity // 64, 8192)  # so a gated row is streamed when it is redone
    assert k < 64 * plan.rank < plan.room <= plan_listed(H100, plan.rows, plan.line, k).survivors


@pytest.mark.parametrize(("rows", "passes"), [(64, 1), (1024, 1), (8192, 4)])
def test_passes_do_not_grow_with_the_capacity(rows, passes):
    assert -(-rows // plan_gated(H100, rows, 1 << 20, 2048, 0, 256 << 20).rows) == passes
