"""DeepGEMM and FlashMLA as second oracles, where vLLM's builds of them import."""

import pytest
import torch

import keysieve as ks
from keysieve import reference
from tests.helpers import filled, ints, relative_error
from tests.ops.attention.test_sparse import attend
from tests.ops.select_tokens.test_tokens import checked_scores, layer


@pytest.mark.parametrize("heads", [32, 64])
def test_scores_agree_with_deepgemms(hopper, record_property, heads):
    deep_gemm = pytest.importorskip("vllm.third_party.deep_gemm")
    q, weights, cache, table = layer(4, 2, 256, heads=heads)
    seen = ints(16383, 16384, 8999, 9000).view(2, 2)
    got = checked_scores(q, weights, cache, ks.Batch(table, seen[:, 1]))
    work = deep_gemm.get_paged_mqa_logits_metadata(seen, 64, deep_gemm.get_num_sms())
    theirs = deep_gemm.fp8_fp4_paged_mqa_logits(
        (q.view(2, 2, heads, 128), None), cache.buffer, weights, seen, table, work, 16384
    )
    error = relative_error(got[got.isfinite()], theirs[got.isfinite()])
    record_property("error", error)
    assert error < 1e-6  # the same tensor cores round the products, so only the order of the fp32 sum differs


@pytest.mark.parametrize("width", [656, 584])
@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_flashmla_reads_our_caches_and_is_no_more_accurate(hopper, record_property, width, heads, with_sinks):
    flashmla = pytest.importorskip("vllm.third_party.flashmla.flash_mla_interface")
    cache, slots = filled(ks.LatentCache.empty(128, 64, width)), torch.randint(8192, (32, 2048), dtype=torch.int32)
    q, sinks = torch.randn(32, 64, cache.dim).bfloat16(), 7 + torch.randn(64) if with_sinks else None
    theirs, _ = flashmla.flash_mla_with_kvcache(
        q[:, None],
        cache.buffer,
        None,
        None,
        512,
        flashmla.get_mla_metadata()[0],
        is_fp8_kvcache=True,
        indices=slots[:, None],
        attn_sink=sinks,
    )
    q, sinks = q[:, :heads], sinks[:heads] if with_sinks else None
    wanted = reference.sparse_attention(q, [(cache, slots)], cache.dim**-0.5, sinks).out
    errors = [relative_error(out, wanted) for out in (attend(q, cache, slots, sinks=sinks).out, theirs[:, 0, :heads])]
    record_property("errors", errors)
    assert errors[1] < 1e-2  # a misread layout would give about 1
    assert errors[0] <= 1.25 * errors[1]
