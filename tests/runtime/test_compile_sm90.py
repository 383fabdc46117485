"""Hopper's scoring and attention kernels compile, keep their registers, and keep their MMAs asynchronous."""

import functools
import re

import pytest
import torch

from keysieve.formats.base import Layout
from keysieve.formats.fp8_nope import FP8_NOPE
from keysieve.formats.fp8_v4 import FP8_V4
from keysieve.formats.fp8_v32 import FP8_V32
from keysieve.kernels.common.attention import Lookup
from keysieve.kernels.sm90.attention_bwd import launch as backward
from keysieve.kernels.sm90.attention_bwd.by_key.launch import by_key_kernel
from keysieve.kernels.sm90.attention_fwd.by_block.launch import pass_kernels
from keysieve.kernels.sm90.attention_fwd.by_block.plan import Shape
from keysieve.kernels.sm90.attention_fwd.dequant.launch import dequant_kernel
from keysieve.kernels.sm90.attention_fwd.launch import attention_kernel
from keysieve.kernels.sm90.attention_fwd.plan import Entries, persistent_tiling, plan_hopper
from keysieve.kernels.sm90.attention_fwd.query_groups.launch import union_kernel
from keysieve.kernels.sm90.attention_fwd.query_groups.plan import plan_groups
from keysieve.kernels.sm90.block_scores import plan as block_scoring
from keysieve.kernels.sm90.block_scores.launch import block_score_kernel
from keysieve.kernels.sm90.fused_select.fallback import fallback_kernel
from keysieve.kernels.sm90.fused_select.plan import AMONG_SAMPLES
from keysieve.kernels.sm90.indexer_loss.lists import bounds_kernel, bwd_kernel, products_kernel
from keysieve.kernels.sm90.indexer_loss.ranges import target_kernel
from keysieve.kernels.sm90.pruning.launch import fold_kernel, pruning_kernel
from keysieve.kernels.sm90.pruning.plan import full_tiling
from keysieve.kernels.sm90.token_scores import plan as scoring
from keysieve.kernels.sm90.token_scores.launch import Variant, score_kernel
from keysieve.kernels.sm90.token_scores.plan import Keys
from keysieve.kernels.topk.launch import TopkVariant, topk_kernel
from keysieve.kernels.topk.plan import plan_filtered
from keysieve.runtime import compiler
from keysieve.runtime.checks import MAX_K
from keysieve.runtime.gpu import Gpu
from tests.runtime.sass import assert_waits_first, overwritten_operands, sass_of

pytestmark = pytest.mark.slow
H100 = Gpu((9, 0), 132)
MODES = ("all", "sample", "filtered", "spans")
V32, V4, BF16 = Entries(9, 8, True, FP8_V32.layout), Entries(8, 8, True, FP8_V4.layout), Entries(9, 8, True)
NOPE, E4M3 = Entries(8, 8, True, FP8_NOPE.layout), Entries(9, 8, True, Layout(576, 576, 0, 576, 576, 0, 0, 0))


def assert_sound(kernel):
    cubin, log = compiler.build(kernel.program, "sm_90a")
    assert kernel.max_shared_bytes <= 227 << 10
    assert " 0 bytes spill stores" in log
    assert not re.search("warning|Performance Loss", log)
    sass = sass_of(cubin)
    assert "EXIT" in sass
    assert not re.search(r"desc\[UR\d*[13579]\]", sass)  # the miscompilation that `per_lane` avoids
    assert not overwritten_operands(sass)
    assert_waits_first(kernel.pdl, sass)
    return log


@pytest.mark.parametrize("heads", scoring.HEADS)
@pytest.mark.parametrize(
    ("rows", "mode", "page_size"),
    [
        (1, "all", 64),
        (2, "all", 64),
        (4, "all", 128),
        (8, "all", 1),
        (1, "filtered", 64),
        *((99, mode, 64) for mode in MODES),
    ],
)
def test_scoring(heads, rows, mode, page_size):
    tiling = scoring.plan_hopper(H100, rows, rows, 1 << 20, heads).tiling
    assert_sound(score_kernel(tiling, Variant(mode, page_size, even_rows=rows <= 8)))


@pytest.mark.parametrize(("heads", "rows", "page_size"), [(64, 1, 64), (64, 99, 64), (32, 99, 1)])
def test_scoring_16_bit_keys(heads, rows, page_size):
    tiling = scoring.tiling_for(rows, heads, keys=Keys("plain", 256))
    assert_sound(score_kernel(tiling, Variant("all", page_size, even_rows=rows <= 8, input="bf16")))


@pytest.mark.parametrize(
    ("heads", "rows", "keys", "options"),
    [
        *((4, rows, Keys("plain", 256), {"input": "bf16"}) for rows in (1, 99)),
        (2, 99, Keys("plain", 256), {"given_heads": 2}),
        (16, 99, Keys(), {}),
        *((32, rows, Keys("mxfp4"), {}) for rows in (1, 99)),
        (32, 1, Keys("mxfp4"), {"entry_keys": 8}),
    ],
    ids=str,
)
def test_scoring_for_the_newer_models(heads, rows, keys, options):
    tiling = scoring.tiling_for(rows, heads, keys=keys)
    assert_sound(score_kernel(tiling, Variant("all", 64, even_rows=rows <= 8, **options)))


@pytest.mark.parametrize(
    ("heads", "kind", "page_size"),
    [(16, "e4m3", 16), (32, "e4m3", 64), (64, "e4m3", 64), (32, "bf16", 1), (64, "bf16", 64)],
)
@pytest.mark.parametrize("mode", ["fold", "bound", "listed", "unlisted"])
def test_scoring_with_pruning(heads, kind, page_size, mode):
    full = full_tiling(heads, Keys("plain", 256) if kind == "bf16" else Keys())
    make = {"fold": functools.partial(fold_kernel, k=MAX_K), "unlisted": score_kernel}.get(mode, pruning_kernel)
    assert_sound(make(full, Variant("bound" if mode == "fold" else mode, page_size, input=kind)))


@pytest.mark.parametrize(("rows", "width", "k"), [(2048, 1 << 15, 512), (2048, 1 << 15, 2048), (128, 1 << 16, 2048)])
def test_selecting_among_candidates(rows, width, k):
    assert_sound(topk_kernel(plan_filtered(H100, rows, width, k), TopkVariant(), "filtered"))


def test_finding_thresholds():
    assert_sound(topk_kernel(AMONG_SAMPLES, TopkVariant(outputs=(True, False, True))))


@pytest.mark.parametrize(("heads", "page_size", "integer"), [(64, 64, "int"), (32, 1, "i64")])
def test_the_fallback(heads, page_size, integer):
    scoring, selecting = Variant("fallback", page_size, integer=integer), TopkVariant(wide_table=integer == "i64")
    assert_sound(fallback_kernel(heads, Keys(), scoring, selecting))


@pytest.mark.parametrize(
    ("entries", "lookup", "rows", "heads", "kv_heads"),
    [
        *((V32, Lookup("slots", 64), rows, heads, 1) for rows, heads in ((1, 16), (8, 16), (128, 16), (32, 64))),
        *((V4, Lookup("slots", 64, 2), rows, heads, 1) for rows, heads in ((32, 8), (128, 16), (128, 64))),
        *((BF16, Lookup("slots", 64), rows, heads, 1) for rows, heads in ((32, 16), (4096, 32), (4096, 128))),
        (Entries(8, 8, True), Lookup("slots", 1, 5, integer="i64", flash_mla=True), 4096, 64, 1),
        (NOPE, Lookup("blocks", 256, 0, 4, tail_back=0), 128, 16, 1),
        (NOPE, Lookup("slots", 256), 128, 64, 1),  # with blocks, this one spills a word
        *((E4M3, Lookup("slots", 64), 128, heads, 1) for heads in (16, 64)),
        (V4, Lookup("slots", 64, 2, flash_mla=True), 128, 16, 1),
        *((Entries(2, 2), Lookup("blocks", 128, 0, 128), rows, 16, 1) for rows in (1, 32, 4096)),
        (Entries(1, 1, dense_heads=True), Lookup("window", 1), 32, 64, 8),
        (Entries(4, 4), Lookup("window", 16, integer="i64", even_rows=False), 8, 64, 2),
    ],
)
def test_attention(entries, lookup, rows, heads, kv_heads):
    plan = plan_hopper(H100, entries, rows, heads, kv_heads, 2048)
    assert_sound(attention_kernel(plan.tiling, lookup, torch.bfloat16, plan.cluster))


@pytest.mark.parametrize("heads", [8, 16])
def test_query_groups(heads):
    grouping = plan_groups(heads, 2048)
    assert_sound(union_kernel(grouping, "int"))
    lookup = Lookup("slots", 64, q_group=grouping.size)
    assert_sound(attention_kernel(persistent_tiling(BF16), lookup, torch.bfloat16, 1))


@pytest.mark.parametrize(("entries", "heads", "q_group"), [(BF16, 16, 4), (V32, 16, 4), (V32, 64, 1), (V4, 64, 1)])
def test_leftover_rows(entries, heads, q_group):
    lookup = Lookup("slots", 64, 2 * (entries is V4), q_group=q_group, remainder=True)
    tiling = plan_hopper(H100, entries, 4096, heads, 1, 2048).tiling
    assert_sound(attention_kernel(tiling, lookup, torch.bfloat16, 1))


@pytest.mark.parametrize(("atoms", "group"), [(2, 4), (1, 3), (2, 16)])
def test_query_groups_of_a_kv_cache(atoms, group):
    grouping = plan_groups(group, 2048, latent=False)
    assert_sound(union_kernel(grouping, "int"))
    tiling = plan_hopper(H100, Entries(atoms, atoms, dense_heads=True), 4096, 8 * group, 8, 2048).tiling
    lookup = Lookup("slots", 64, q_group=grouping.size, remainder=True)
    assert_sound(attention_kernel(tiling, lookup, torch.bfloat16, 1))


def test_dequantising():
    assert_sound(dequant_kernel(V4, Lookup("slots", 64, 2)))


@pytest.mark.parametrize(("half_sums", "fp8_cache"), [(False, False), (True, False), (True, True)])
def test_attention_by_block(half_sums, fp8_cache):
    for kernel in pass_kernels(Shape(1, 16, 16, 16, 128, 1, 128, 128, half_sums, fp8_cache), torch.bfloat16):
        assert_sound(kernel)


@pytest.mark.parametrize(("heads", "dim"), [(16, 576), (32, 576), (64, 576), (128, 576), (64, 512)])
def test_gradients(heads, dim):
    for kernel in backward.gradient_kernels(backward.Shape(heads, dim)).values():
        assert " 0 bytes stack frame" in assert_sound(kernel)


@pytest.mark.parametrize(("heads", "dim"), [(16, 576), (64, 576), (128, 576), (64, 512)])
def test_gradients_target(heads, dim):
    assert " 0 bytes stack frame" in assert_sound(target_kernel(heads, dim, 64))


@pytest.mark.parametrize(
    ("kernel", "sizes"),
    [
        *((by_key_kernel, (4, 16, 128, by_pick)) for by_pick in (False, True)),
        (bounds_kernel, [64]),
        *((products_kernel, (True, heads, dim, 64)) for heads, dim in ((16, 512), (64, 576), (128, 576))),
        (products_kernel, (False, 64, 128, 1)),
        *((bwd_kernel, (64, 1, for_keys)) for for_keys in (False, True)),
    ],
)
def test_gradients_by_key_and_of_the_loss(kernel, sizes):
    assert " 0 bytes stack frame" in assert_sound(kernel(*sizes))


@pytest.mark.parametrize(("kind", "key_bytes", "rows"), [("e4m3", 128, 1), ("e4m3", 128, 99), ("bf16", 256, 99)])
def test_block_scoring(kind, key_bytes, rows):
    variant = Variant("all", 128, even_rows=rows == 1, input=kind)
    assert_sound(block_score_kernel(block_scoring.tiling_for(rows, 1, key_bytes), variant))
