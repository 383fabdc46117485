"""The launch plans, as pure functions."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keysieve.formats.fp8_v4 import FP8_V4
from keysieve.formats.fp8_v32 import FP8_V32
from keysieve.kernels.common import splits
from keysieve.kernels.common.block_scoring import rows_per_pass as block_rows_per_pass
from keysieve.kernels.common.passes import scratch_width
from keysieve.kernels.common.sources import Reach
from keysieve.kernels.common.token_selection import rows_per_pass
from keysieve.kernels.portable.attention_fwd.latent import plan as latent_plan
from keysieve.kernels.portable.attention_fwd.paged_plan import plan_paged
from keysieve.kernels.portable.attention_fwd.sparse_plan import plan_attention
from keysieve.kernels.portable.block_scores import plan as block_plan
from keysieve.kernels.portable.token_scores.plan import Shape, plan_scores
from keysieve.kernels.sm90.attention_fwd.plan import Entries, plan_hopper
from keysieve.kernels.sm90.fused_select.plan import plan_fused, threshold_rank
from keysieve.kernels.topk.launch import page_divider
from keysieve.kernels.topk.plan import longest_list, plan_filtered, plan_topk
from keysieve.runtime.gpu import Gpu
from tests.cards import CARDS

H100 = Gpu((9, 0), 132)
GPUS = st.sampled_from([H100, Gpu((9, 0), 78), Gpu((9, 0), 132, portable=True), Gpu((8, 9), 24), *CARDS.values()])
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
    assert plan.shared_bytes(k) <= (227 if gpu.large_smem else 99) << 10
    assert gpu.uses("clusters") or (plan.cluster == 1 and not plan.pdl and not plan.outliers)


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


@settings(max_examples=500)
@given(
    GPUS,
    ROWS,
    ROWS,
    WIDTHS,
    st.integers(1, 200),
    st.integers(1, 256),
    st.sampled_from([(1, False), (1, True), (2, False)]),
)
def test_a_scoring_plan_fits_its_gpu_and_has_teams_for_every_row(gpu, rows, each, capacity, heads, dim, kind):
    shape = Shape(heads, dim * kind[0], dim * kind[0], kind[1])
    plan = plan_scores(gpu, rows, min(each, rows), capacity, shape)
    tiling, sections = plan.tiling, -(-rows // (plan.group_rows * plan.section_groups))
    assert tiling.shared_bytes(shape) <= 99 << 10
    assert tiling.rows * shape.head_block * shape.steps <= 8 * 64
    assert plan.group_rows <= tiling.team * tiling.rows
    assert plan.ctas * tiling.warps >= sections * plan.section_teams * tiling.team > 0


@pytest.mark.parametrize("name", CARDS)
def test_plans_fill_each_card(name):
    """A short turn over a long prefix, and one request's decode, which must not take a second wave."""
    gpu = CARDS[name]
    shape, sms = Shape(64, 128, 128, not gpu.uses("FP8")), gpu.multiprocessors
    assert plan_scores(gpu, 305, 305, 80832, shape).ctas >= 4 * sms
    assert plan_scores(gpu, 1, 1, 131072, shape).ctas == 2 * sms
    plan = latent_plan.plan_latent(gpu, latent_plan.Entries(576, 0), 16, 16, 2048)
    assert 0.7 * sms <= 16 * plan.splits <= sms * gpu.ctas_that_fit(plan.tiling.shared_bytes)


@given(GPUS, ROWS, st.integers(1, 200), WIDTHS, st.sampled_from([0, 704, 1216]), st.none() | st.integers(1, 999))
def test_latent_plans_fit_and_can_ignore_the_batch(gpu, rows, heads, keys, raw_bytes, wanted):
    def plan(rows, invariant):
        return latent_plan.plan_latent(gpu, latent_plan.Entries(576, raw_bytes), rows, heads, keys, wanted, invariant)

    free, many, one = plan(rows, False), plan(rows, True), plan(1, True)
    assert free.tiling.shared_bytes <= 99 << 10
    assert 1 <= free.splits <= (wanted or latent_plan.MOST_SPLITS)
    assert (many.tiling.tile_m, many.splits) == (one.tiling.tile_m, one.splits)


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
def test_attention_splits_cover_the_keys(gpu, rows, heads, widths, wanted):
    plan = plan_attention(gpu, rows, heads, 1, 128, tuple(widths), wanted)
    tiles = sum(-(-width // plan.keys) for width in widths)
    assert (plan.splits - 1) * plan.steps < max(tiles, 1) <= plan.splits * plan.steps
    assert plan.splits <= (wanted or max(1, (8 if plan.warps == 1 else 2) * gpu.multiprocessors // rows))


@given(ROWS, st.integers(1, 128), st.integers(2, 256))
def test_partial_results_stay_within_their_limit(rows, heads, parts):
    assert 0 < splits.rows_per_pass(rows, heads, 512, parts) * parts * heads * 513 * 4 <= splits.PARTIALS_BYTES


@given(GPUS, st.integers(2, 100_000), st.integers(1, 128), st.integers(1, 5000))
def test_a_batch_invariant_plan_ignores_the_rows(gpu, rows, heads, k):
    def plan(rows, invariant):
        return plan_attention(gpu, rows, heads, 1, 128, (k,), None, invariant)

    assert plan(rows, True) == plan(1, True)
    assert k <= 64 or plan(1, False).splits > plan(100_000, False).splits  # so the flag is what makes them agree


@given(GPUS, ROWS, WIDTHS, st.integers(1, 9), st.integers(1, 999), st.none() | st.integers(1, 10**6))
def test_the_block_scorers_key_tile_ignores_the_batch(gpu, rows, capacity, heads, block_size, wanted):
    plan = block_plan.plan_blocks(gpu, rows, rows, heads, 128, capacity, block_size, wanted)
    alone = block_plan.plan_blocks(gpu, 1, 1, heads, 128, 64, block_size)
    assert plan.keys == alone.keys
    assert not gpu.large_smem or plan.block_m % (16 * plan.warps) == 0
    assert (
        gpu.large_smem
        or block_plan.plan_blocks(gpu, rows, rows, heads, 128, capacity, block_size, lse=True).block_m == 64
    )
    assert 1 <= plan.splits <= max(1, min(-(-capacity // block_size), wanted or 65535, 65535))


@pytest.mark.parametrize(("rows", "capacity"), [(1, 131072), (305, 80896), (1000, 901120), (16384, 216448)])
def test_the_block_scorer_fills_the_gpu(rows, capacity):
    plan = block_plan.plan_blocks(H100, rows, rows, 1, 128, capacity, 128)
    assert -(-rows // plan.block_m) * plan.splits * plan.warps >= 1.9 * 4 * H100.multiprocessors


@given(ROWS, WIDTHS, st.integers(1, 8))
def test_block_scratch_stays_within_its_limit(rows, capacity, heads):
    step = block_rows_per_pass(rows, heads, capacity, 128, 2 << 20)
    assert 0 < step * heads * 4 * (scratch_width(-(-capacity // 128)) + 1) <= 2 << 20


REACHES = st.builds(Reach, window=st.integers(1, 1 << 22)) | st.builds(Reach, st.integers(1, 999), st.integers(0, 99))


@given(GPUS, ROWS, WIDTHS, st.integers(1, 80), REACHES, st.none() | st.integers(1, 10**6))
def test_paged_plans_hold_each_group_and_can_ignore_the_batch(gpu, rows, capacity, group, reach, wanted):
    def plan(rows, capacity, invariant):
        return plan_paged(gpu, rows, rows, 2 * group, 2, (128, 128), capacity, 16, reach, wanted, invariant)

    free, fixed = plan(rows, capacity, False), plan(rows, capacity, True)
    assert free.width >= group
    assert reach.block_size is None or free.width % free.block_m == 0
    assert fixed.width % fixed.block_m == 0
    assert fixed == plan(1, 16, True)


ENTRIES = st.one_of(
    st.builds(Entries, st.integers(1, 4), st.integers(1, 4), st.just(False), st.none(), st.booleans()),
    st.sampled_from([Entries(9, 8, True, FP8_V32.layout), Entries(8, 8, True, FP8_V4.layout), Entries(9, 8, True)]),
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
    assert free.tiling.ctas_per_sm * (free.tiling.shared_bytes + 1024) <= 228 << 10
    assert free.cluster in (1, free.splits)
    assert free.cluster <= gpu.widest_cluster
    assert 1 <= free.splits <= (wanted or 256)
    assert (many.tiling.tile_m, many.splits, many.cluster) == (one.tiling.tile_m, one.splits, one.cluster)


@given(ROWS, st.integers(1 << 17, 1 << 22), st.integers(1, 4096), st.integers(17 << 20, 1 << 30))
def test_fused_scratch_stays_within_its_limit(rows, capacity, k, limit):
    plan = plan_fused(H100, rows, capacity, k, 8448, limit)
    if isinstance(plan, str):
        assert rows_per_pass(rows, capacity, 8448, limit) == rows or limit < 8 * capacity
        return
    floats = max(plan.rows * plan.buffer, plan.fallback_rows * scratch_width(capacity))
    assert 4 * floats + plan.rows * (8448 + 8 * threshold_rank(k) + 12) <= limit - 2048
    assert plan.buffer % 4 == 0
    assert plan.buffer >= max(2 * longest_list(k), 4 + capacity // 64, 8192)  # so a row that falls back is streamed
    assert k < 64 * threshold_rank(k) < longest_list(k) <= plan_filtered(H100, plan.rows, plan.buffer, k).survivors


@pytest.mark.parametrize(("rows", "passes"), [(64, 1), (1024, 1), (8192, 4)])
def test_passes_do_not_grow_with_the_capacity(rows, passes):
    assert -(-rows // plan_fused(H100, rows, 1 << 20, 2048, 0, 256 << 20).rows) == passes
