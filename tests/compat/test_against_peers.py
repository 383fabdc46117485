"""Each adapter against its peer on the same arguments, eagerly and from a CUDA graph, where the peer imports."""

import pytest
import torch
import triton

from keysieve.compat import deep_gemm, flash_mla, sglang
from tests.compat import problems
from tests.helpers import captured, ints, relative_error, shuffled_table

OPS = "sglang.kernels.ops.attention"


def without_autotuning(monkeypatch, module):
    """For a module of SGLang's Triton kernels, whose autotuning takes minutes."""
    for kernel in vars(module).values():
        while isinstance(kernel, triton.runtime.Heuristics):
            kernel = kernel.fn
        if isinstance(kernel, triton.runtime.Autotuner):
            fitting = [config for config in kernel.configs if config.kwargs.get("BLOCK_SIZE_K", 128) >= 128]
            monkeypatch.setattr(kernel, "configs", (fitting or kernel.configs)[:1])


def eager_and_replayed(call):
    """Each as a sequence of tensors."""
    graph, replayed = captured(call)
    for tensor in replayed:
        tensor.zero_()
    graph.replay()
    return call(), replayed


@pytest.mark.parametrize("each", [1, 2])
def test_paged_logits(hopper, each):
    peer = pytest.importorskip("vllm.third_party.deep_gemm")
    (q, *arguments), longest = problems.paged_logits(each, 64)
    seen = torch.arange(longest) < arguments[2].view(-1, 1)

    def run(library):
        plan = library.get_paged_mqa_logits_metadata(arguments[2], 64, peer.get_num_sms())
        return [library.fp8_fp4_paged_mqa_logits((q, None), *arguments, plan, longest)]

    for (got,) in eager_and_replayed(lambda: run(deep_gemm)):
        assert relative_error(got[seen], run(peer)[0][seen]) < 1e-6  # the order of an fp32 sum


def test_contiguous_logits(hopper):
    peer = pytest.importorskip("vllm.third_party.deep_gemm")
    q, *arguments = problems.ragged_logits(64)
    seen, wanted = (
        torch.arange(300) < (arguments[3] - arguments[2])[:, None],
        peer.fp8_fp4_mqa_logits((q, None), *arguments, 300),
    )
    for (got,) in eager_and_replayed(lambda: [deep_gemm.fp8_fp4_mqa_logits((q, None), *arguments, 300)]):
        assert relative_error(got[seen], wanted[seen]) < 2**-11


def assert_same_attention(got, wanted):
    """Each side is within 6e-3 of the truth. Infinities, which mark empty rows, must match."""
    assert [ours.shape for ours in got] == [theirs.shape for theirs in wanted]
    assert relative_error(got[0], wanted[0]) < 6e-3
    for ours, theirs in zip(got[1:], wanted[1:], strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=6e-3)


@pytest.mark.parametrize("width", [656, 584])
def test_flashmla_decode(hopper, width):
    peer, options = pytest.importorskip("vllm.third_party.flashmla.flash_mla_interface"), problems.decode_options(width)

    def run(library):
        return library.flash_mla_with_kvcache(tile_scheduler_metadata=library.get_mla_metadata()[0], **options)

    for got in eager_and_replayed(lambda: run(flash_mla)):
        assert_same_attention(got, run(peer))


@pytest.mark.parametrize("with_sink", [False, True])
def test_flashmla_prefill(hopper, with_sink):
    peer, options = (
        pytest.importorskip("vllm.third_party.flashmla.flash_mla_interface"),
        problems.prefill_options(with_sink),
    )
    for got in eager_and_replayed(lambda: flash_mla.flash_mla_sparse_fwd(**options)):
        assert_same_attention(got, peer.flash_mla_sparse_fwd(**options))


@pytest.mark.parametrize("form", ["paged", "ragged", "packed"])
def test_sglangs_top_k(hopper, form):
    peer, scores = pytest.importorskip(f"{OPS}.dsv4.topk"), problems.distinct_scores(4, 20480)
    lengths, starts, table, lines = (
        ints(20000, 300, 0, 5000),
        ints(0, 7, 9, 102),
        shuffled_table(4, 320),
        ints(3, 3, 0, 1),
    )

    def run(library):
        copy, (out, raw) = scores.clone(), torch.zeros(2, 4, 512, dtype=torch.int32)  # the peer writes to the scores
        if form == "paged":
            library.topk_transform_paged_v2(copy, lengths, table, out, 64, library.plan_topk_v2(lengths), raw)
        elif form == "ragged":
            library.topk_transform_ragged_v2(copy, lengths, out_offsets=starts, out_indices=out, row_starts=starts)
        else:
            library.topk_transform_packed_v2(copy, lengths, table, out, 64, row_starts=starts, row_to_batch=lines)
        return [torch.stack([out, raw]).sort().values]

    for (got,) in eager_and_replayed(lambda: run(sglang)):
        assert torch.equal(got, run(peer)[0])


@pytest.mark.parametrize("decode", [False, True])
def test_sglangs_block_indexer(hopper, monkeypatch, decode):
    name = "flash_decode_with_topk_idx" if decode else "flash_prefill_with_topk_index"
    peer = pytest.importorskip(f"{OPS}.minimax_sparse.{'decode' if decode else 'prefill'}.flash_with_topk_idx")
    without_autotuning(monkeypatch, peer)
    options = problems.minimax_options(128, decode)
    wanted = getattr(peer, name)(**options)
    for (got,) in eager_and_replayed(lambda: getattr(sglang, name)(**options)[1:2]):
        assert torch.equal(got.sort().values, wanted[1].sort().values)
    assert len(getattr(sglang, name)(**options)) == len(wanted)
