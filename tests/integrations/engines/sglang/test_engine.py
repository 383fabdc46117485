"""The plugin inside the released SGLang, through its own loader. `make test-engines` runs it."""

import contextlib
import types
from unittest import mock

import pytest
import torch

import keysieve as ks
from keysieve.compat import deep_gemm, sglang
from keysieve.integrations.engines import plugin
from keysieve.integrations.engines import sglang as entry
from keysieve.runtime import device
from tests.compat import problems
from tests.helpers import filled, ints, relative_error
from tests.integrations.engines import recorded
from tests.integrations.engines.sglang.compiled import flash_attn_with_kvcache
from tests.integrations.engines.vllm import compiled
from tests.ops.attention.checks import TOLERANCE


def test_the_loader_finds_the_plugin_and_every_hook_point(replaced):
    assert (replaced.settings.stages, replaced.given_up) == (set(plugin.STAGES), {})
    found, as_recorded = recorded.found_and_recorded("sglang", entry.HOOKS)
    assert found == as_recorded


@pytest.mark.parametrize("strict", ["0", "1"])
def test_under_ray_the_plugin_says_that_it_is_absent(replaced, monkeypatch, caplog, strict):
    from sglang.srt.server_args import ServerArgs

    monkeypatch.setenv("KEYSIEVE_STRICT", strict)
    monkeypatch.setattr(ServerArgs, "resolve_once", lambda _: None)
    entry.start("topk")
    ServerArgs(model_path="dummy").resolve_once()
    assert caplog.messages == []
    with pytest.raises(plugin.NotServed, match="absent") if strict == "1" else contextlib.nullcontext():
        ServerArgs(model_path="dummy", use_ray=True).resolve_once()
    assert [message.rpartition(", so ")[2] for message in caplog.messages] == ["keysieve is absent"]


def test_the_sms_that_deep_gemm_is_kept_off_are_left_free(replaced, monkeypatch):
    from sglang.srt.layers import deep_gemm_wrapper

    monkeypatch.setattr("keysieve.integrations.engines.sglang.current_multiprocessors", lambda: 132)
    monkeypatch.setattr(deep_gemm_wrapper.entrypoint, "deep_gemm", mock.MagicMock(), raising=False)
    for num_sms, free in ((100, 32), (None, 0)):
        with deep_gemm_wrapper.configure_deep_gemm_num_sms(num_sms):
            assert device.free_sms == free
        assert device.free_sms == 0


def test_top_k(replaced):
    from sglang.kernels.ops.attention.dsv4 import topk

    scores, table, outs = (
        torch.tensor([[9.0, 1, 5, 3, 8]]),
        ints(4, 2, 0)[None],
        torch.zeros(3, 1, 2, dtype=torch.int32),
    )
    topk.topk_transform_paged_v2(scores, ints(5), table, outs[0], 2, None)
    topk.topk_transform_ragged_v2(scores, ints(4), out_offsets=ints(10), out_indices=outs[1])
    topk.topk_transform_packed_v2(scores, ints(3), table, outs[2], 2, row_starts=ints(1))
    assert outs[:, 0].tolist() == [[8, 0], [10, 12], [9, 4]]


def test_indexers(replaced):
    from sglang.kernels.ops.attention.minimax_sparse.prefill.flash_with_topk_idx import flash_prefill_with_topk_index
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

    arguments, longest = problems.paged_logits()
    got = Indexer._paged_mqa_logits(types.SimpleNamespace(index_topk=8), *arguments, None, longest, clean_logits=True)
    assert torch.equal(got, deep_gemm.fp8_paged_mqa_logits(*arguments, None, longest, True))
    options = problems.minimax_options(128, decode=False)
    assert torch.equal(flash_prefill_with_topk_index(**options)[1], sglang.flash_prefill_with_topk_index(**options)[1])


def backend(**fields):
    """The engine's own class, with the fields that its three attention methods read, over stand-ins for its kernels."""
    from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend

    made = object.__new__(DeepseekSparseAttnBackend)
    defaults = {"num_splits": 0, "dsa_index_kpool": 1, "dsa_index_topk": 8, "physical_page_size": 64}
    defaults |= {"sparse_prefill_small_heads": False, "flashmla_sparse_head_padding": 64, "_sink_pad_cache": {}}
    defaults |= {"kv_cache_dim": 656, "dsa_kv_cache_store_fp8": True, "flashmla_kv_format": "V32"}
    vars(made).update(
        defaults | fields,
        _call_flash_mla_sparse_fwd=compiled.flash_mla_sparse_fwd,
        _call_flash_mla_with_kvcache=compiled.flash_mla_with_kvcache,
    )
    return made


def both_ways(replaced, call, outcome="served"):
    before = replaced.calls.copy()
    with plugin.suspended():
        theirs = call()
    ours = call()
    assert ours.shape == theirs.shape
    assert relative_error(ours, theirs) <= (TOLERANCE if ours.is_cuda else 0)  # on a CPU both work in fp64
    assert [key[:2] for key in (replaced.calls - before).elements()] == [("attention", outcome)]


def lists(rows):
    counts = torch.randint(1, 9, (rows,), dtype=torch.int32)
    return torch.randint(128, (rows, 8), dtype=torch.int32).masked_fill(torch.arange(8) >= counts[:, None], -1), counts


def test_attention_in_place_of_flash_attention(replaced, monkeypatch):
    monkeypatch.setattr("sglang.srt.layers.attention.dsa_backend.flash_attn_with_kvcache", flash_attn_with_kvcache)
    q, keys, (slots, counts) = torch.randn(3, 16, 576).bfloat16(), torch.randn(128, 1, 576).bfloat16(), lists(3)
    starts = torch.arange(4)
    arguments = q[..., 512:], keys, 512, q[..., :512], slots, counts, starts, starts, 1, 0.04, 0.0, 1
    both_ways(replaced, lambda: backend()._forward_fa3(*arguments))
    both_ways(replaced, lambda: backend(dsa_index_kpool=4)._forward_fa3(*arguments), "refused")
    slots[0, 0] = -1
    without_rope = q[..., :0], keys[..., :512].contiguous(), *arguments[2:]
    both_ways(replaced, lambda: backend(dsa_index_kpool=4)._forward_fa3(*without_rope))


@pytest.mark.parametrize(("rows", "heads"), [(3, 16), (300, 16), (300, 64)])
def test_attention_in_place_of_flashmlas_prefill(replaced, rows, heads):
    q, keys, (slots, counts) = (
        torch.randn(rows, heads, 576).bfloat16(),
        torch.randn(128, 1, 576).bfloat16(),
        lists(rows),
    )
    sinks = torch.randn(heads)
    both_ways(replaced, lambda: backend()._forward_flashmla_sparse(q, keys, 512, slots, 0.04, counts, sinks))


@pytest.mark.parametrize(("padded_heads", "covered_rows"), [(8, 3), (64, 3), (8, 2)])
def test_attention_in_place_of_flashmlas_decode(replaced, padded_heads, covered_rows):
    q, (slots, counts) = torch.randn(3, padded_heads, 576).bfloat16(), lists(3)
    keys = filled(ks.LatentCache.empty(2, 64)).buffer.view(128, 1, 656)
    layer = types.SimpleNamespace(tp_q_head_num=8, head_dim=576)
    metadata = types.SimpleNamespace(dsa_cache_seqlens_int32=counts[:covered_rows], flashmla_metadata=mock.Mock())
    both_ways(replaced, lambda: backend()._forward_flashmla_kv(q, keys, 512, 0.04, layer, metadata, slots, None))


def test_latents_without_rope_in_place_of_flashmlas_decode(replaced):
    q, (slots, counts) = torch.randn(3, 8, 512).bfloat16(), lists(3)
    keys = filled(ks.LatentCache.empty(2, 64, format="fp8_nope")).buffer.view(128, 1, 528)
    layer = types.SimpleNamespace(tp_q_head_num=8, head_dim=512)
    metadata = types.SimpleNamespace(dsa_cache_seqlens_int32=counts, flashmla_metadata=mock.Mock())
    made = backend(kv_cache_dim=528, flashmla_kv_format="V32_NO_ROPE")
    both_ways(replaced, lambda: made._forward_flashmla_kv(q, keys, 512, 0.04, layer, metadata, slots, None))
