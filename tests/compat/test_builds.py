"""The calls that the engines make of each peer's builds, which differ in their parameters."""

import math

import pytest
import torch

import keysieve as ks
from keysieve.compat import deep_gemm, flash_mla, sglang
from keysieve.runtime.observe import observing
from tests.compat import problems
from tests.helpers import ints, same_bits


def test_deep_gemms_paged_logits():
    (q, *arguments), longest = problems.paged_logits()
    arguments = *arguments, None, longest
    wanted = deep_gemm.fp8_paged_mqa_logits(q, *arguments, True, indices=None)
    call, seen = deep_gemm.fp8_fp4_paged_mqa_logits, wanted.isfinite()
    for got in (call((q, None), *arguments, clean_logits=True), call((q, None), *arguments, True, torch.float32, None)):
        assert same_bits(got, wanted)
    for got in (
        call((q, None), *arguments, False, logits_dtype=torch.float32),
        call((q, None), *arguments, torch.float32, None),
        call(q, *arguments, None),
    ):
        assert same_bits(got[seen], wanted[seen])
    with pytest.raises(ks.Unsupported, match="indices is given"):
        call(q, *arguments, ints(0, 1))


def test_deep_gemms_contiguous_logits():
    q, *arguments = problems.ragged_logits()
    in_place, from_zero = (deep_gemm.fp8_mqa_logits(q, *arguments, True, width) for width in (0, 300))
    call = deep_gemm.fp8_fp4_mqa_logits
    assert same_bits(call((q, None), *arguments), in_place)
    for wanted, got in (
        (in_place, call((q, None), *arguments, clean_logits=False)),
        (from_zero, call((q, None), *arguments, False, 300, logits_dtype=torch.float32)),
        (from_zero, call((q, None), *arguments, 300, torch.float32, None)),
        (from_zero, call(q, *arguments, 300, None)),
    ):
        assert same_bits(got[wanted.isfinite()], wanted[wanted.isfinite()])
    with pytest.raises(TypeError, match="max_seqlen_k are one argument"):
        call(q, *arguments, 300, max_seqlen_k=300)


def test_flashmlas_prefill_figures_in_base_2_or_not_at_all():
    options = problems.prefill_options(True, 2)
    out, *natural = flash_mla.flash_mla_sparse_fwd(**options, use_legacy=False, return_log2_lse=None)
    same, *in_base_2 = flash_mla.flash_mla_sparse_fwd(**options, use_legacy=True, return_log2_lse=True)
    torch.testing.assert_close(in_base_2, [one * math.log2(math.e) for one in natural])
    alone = flash_mla.flash_mla_sparse_fwd(**options, return_log2_lse=False)
    assert (same_bits(same, out), same_bits(alone[0], out), alone[1:]) == (True, True, (None, None))


def test_flashmlas_decode_as_sglang_calls_it():
    options = problems.decode_options(656, 2) | {"tile_scheduler_metadata": None}
    more = {"is_fp8_kvcache": None, "use_legacy": True, "kv_format": None, "descale_q": None, "descale_k": None}
    wanted, got = flash_mla.flash_mla_with_kvcache(**options), flash_mla.flash_mla_with_kvcache(**options | more)
    assert all(map(same_bits, got, wanted))
    with pytest.raises(ks.Unsupported, match="descale_k is given"):
        flash_mla.flash_mla_with_kvcache(**options, descale_k=torch.ones(1))


@pytest.mark.parametrize(("rows", "width"), [(1, 4096), (1, 1 << 17), (64, 1 << 17), (300, 1 << 15)])
def test_sglangs_top_k_lets_the_next_kernel_start_early_only_if_asked(tuned, rows, width):
    scores, lengths, out = torch.empty(rows, width), torch.empty(rows).int(), torch.empty(rows, 2048).int()

    def releases_early(call):
        steps = []
        with observing(lambda planned, _: steps.extend(planned.choice.steps)):
            call()
        return steps[-1][2].release_early and steps[-1][2].outliers is None  # the last kernel is then the outliers'

    table = lengths[:, None].expand(-1, width).contiguous()
    paged = scores, lengths, table, out, 1
    assert not releases_early(lambda: sglang.topk_transform_paged_v2(*paged, None))
    assert not releases_early(lambda: sglang.topk_transform_packed_v2(*paged, row_starts=lengths))
    assert not releases_early(
        lambda: sglang.topk_transform_ragged_v2(scores, lengths, out_offsets=lengths, out_indices=out)
    )
    asked = releases_early(lambda: sglang.topk_transform_paged_v2(*paged, None, trigger_at_entry=True))
    assert asked == releases_early(lambda: ks.topk(scores, 2048, lengths=lengths))
