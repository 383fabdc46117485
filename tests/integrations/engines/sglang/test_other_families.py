"""DeepSeek-V4 and MiniMax-M3, against SGLang's own methods."""

import sys
import types
from unittest import mock

import pytest
import torch

import keysieve as ks
from keysieve.compat import deep_gemm
from keysieve.integrations.engines import plugin
from tests.compat import problems
from tests.compat.test_against_peers import without_autotuning
from tests.emulator import interpreter
from tests.helpers import FP8, batch_of, filled, relative_error
from tests.integrations.engines.vllm import compiled
from tests.ops.attention.checks import TOLERANCE

REQUESTS, K = [(200, 5), (20, 20), (132, 7)], 64


def backend_of(pool, **fields):
    from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend

    made = object.__new__(DeepseekV4AttnBackend)
    vars(made).update(dict.fromkeys(("is_dsv41", "trtllm_attn", "_swa_interleaved", "mtp_enabled"), False))
    vars(made).update(fields, token_to_kv_pool=pool, hisparse_coordinator=None)
    return made


def forward_of(mode, **fields):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    unset = dict.fromkeys(("_original_forward_mode", "tbo_parent_token_range"))
    return types.SimpleNamespace(forward_mode=ForwardMode[mode], batch_size=len(REQUESTS), **unset, **fields)


@pytest.mark.parametrize("mode", ["EXTEND", "DECODE"])
def test_deepseek_v4_selects_what_the_engine_does(replaced, agrees, monkeypatch, mode):
    """The engine scores through DeepGEMM, for which our adapter stands in."""
    from sglang.srt.layers.attention.dsv4.indexer import PagedIndexerMetadata

    (batch, rows), cache = batch_of(REQUESTS, 64), filled(ks.IndexCache.empty(12, 64))
    owners = torch.repeat_interleave(batch.query_starts.diff())
    seen = (batch.lengths[owners] - batch.query_starts[1:][owners] + torch.arange(rows) + 1).int()
    step = mock.Mock(spec=PagedIndexerMetadata, page_table=batch.page_table[owners], compressed_seq_lens=seen)
    vars(step).update(compressed_page_size=64, max_compressed_seq_len=256, use_prefill_cuda_graph=False)
    vars(step).update(deep_gemm_metadata=None, topk_metadata=None)
    prepared = torch.randn(rows, 64, 128).to(FP8), torch.randn(rows, 64, 1)
    pool = types.SimpleNamespace(get_index_k_with_scale_buffer=lambda layer_id: cache.buffer.flatten(1))
    top_k = types.SimpleNamespace(is_torch=bool, is_flashinfer=bool, should_use_topk_v2=lambda: True)
    monkeypatch.setitem(sys.modules, "deep_gemm", deep_gemm)
    monkeypatch.setattr("sglang.srt.runtime_context.get_parallel", lambda: types.SimpleNamespace(attn_cp_size=1))
    monkeypatch.setattr("sglang.srt.layers.attention.dsv4.indexer.get_global_indexer_capturer", lambda: None)

    def select():
        positions, slots = lists = torch.full((2, rows, K), -77, dtype=torch.int32)
        core = types.SimpleNamespace(positions=seen, c4_sparse_page_indices=slots, c4_sparse_raw_indices=positions)
        metadata = types.SimpleNamespace(indexer_metadata=step, core_metadata=core)
        backend = backend_of(pool, forward_metadata=metadata, dsa_topk_backend=top_k)
        backend._forward_prepare_normal = mock.Mock(side_effect=[prepared])  # the compressor must advance only once
        indexer, hidden = types.SimpleNamespace(use_fp4_indexer=False, layer_id=0), torch.empty(rows, 1)
        backend.forward_c4_indexer(hidden, hidden, indexer, forward_of(mode, extend_start_loc=batch.query_starts[:-1]))
        return lists

    with plugin.suspended("indexer"):
        theirs = select()
    before = replaced.calls.copy()
    assert torch.equal(select(), theirs)
    assert replaced.calls - before == {("indexer", "served", ""): 1}
    assert (theirs[:, -1] >= 0).all()
    assert agrees("indexer", select)


@pytest.mark.parametrize("ratio", [0, 4, 128, 1, 2])
def test_deepseek_v4_and_v41_attend_as_the_engine_does(replaced, agrees, monkeypatch, ratio):
    from sglang.srt.layers.attention.deepseek_v4_backend import DeepSeekV4TokenToKVPool, DSV4AttnMetadata

    rows, heads, page_size = 3, 8, 256 // (ratio or 1)
    window, extra = (
        filled(ks.LatentCache.empty(2, 64, 584)),
        filled(ks.LatentCache.empty(256 // page_size, page_size, 584)),
    )
    answers = {"get_swa_key_page_size": 64, "get_extra_key_page_size": page_size}
    answers |= dict.fromkeys(("get_swa_key_bytes_per_token", "get_extra_key_bytes_per_token"), 584)
    answers |= {"get_swa_key_buffer_radix": window.buffer.flatten(1), "get_extra_key_buffer": extra.buffer.flatten(1)}
    pool = mock.Mock(spec=DeepSeekV4TokenToKVPool, **{f"{name}.return_value": one for name, one in answers.items()})
    (recent, listed), (lengths, extra_lengths) = (
        torch.randint(128, (2, 4, 64)).int(),
        torch.randint(1, 65, (2, 4)).int(),
    )
    core = mock.Mock(spec=DSV4AttnMetadata, swa_page_indices=recent, swa_topk_lengths=lengths)
    core.sparse_page_indices.return_value, core.sparse_topk_lengths.return_value = listed, extra_lengths
    backend = backend_of(pool, forward_metadata=types.SimpleNamespace(core_attn_metadata=core), softmax_scale=0.04)
    vars(backend).update(head_dim_v=512, _flash_mla_with_kvcache=compiled.flash_mla_with_kvcache)
    backend._use_sparse_prefill, backend.is_dsv41 = lambda *_, **__: False, ratio in (1, 2)
    monkeypatch.setattr(f"{type(backend).__module__}._maybe_precompute_flashmla_sched_meta", mock.Mock())
    q, layer = torch.randn(rows, 64, 512).bfloat16(), types.SimpleNamespace(layer_id=0, tp_q_head_num=heads)
    arguments = q, q, q, layer, forward_of("DECODE"), ratio, False, 3 + torch.randn(64)

    with plugin.suspended():
        theirs = backend._forward_attention(*arguments)
    before, ours = replaced.calls.copy(), backend._forward_attention(*arguments)
    assert replaced.calls - before == {("attention", "served", ""): 1}
    assert ours.shape == theirs.shape
    assert relative_error(ours[:, :heads], theirs[:, :heads]) <= (TOLERANCE if q.is_cuda else 0)
    assert agrees("attention", lambda: backend._forward_attention(*arguments))


def test_minimax_m3_prefill_attention(replaced, agrees, on_gpu, monkeypatch):
    from sglang.kernels.ops.attention.minimax_sparse.prefill import flash_with_topk_idx, topk_sparse

    options = problems.minimax_options(128, decode=False)
    blocks = flash_with_topk_idx.flash_prefill_with_topk_index(**options)[1]
    shared = (
        "sink",
        "req_to_token",
        "slot_ids",
        "block_size_q",
        "block_size_k",
        "cu_seqlens",
        "seq_lens",
        "prefix_lens",
    )
    q, (keys, values) = torch.randn(130, 32, 128).bfloat16(), torch.randn(2, 3072, 2, 128).bfloat16()
    given = {name: options[name] for name in (*shared, "max_seqlen_q", "cu_seqblocks_q", "max_seqblock_q")}
    given |= {"q": q, "k_cache": keys, "v_cache": values, "topk_idx": blocks}
    before, ours = replaced.calls.copy(), topk_sparse.flash_prefill_with_gqa_share_sparse(**given)
    assert replaced.calls - before == {("attention", "served", ""): 1}
    positions = (blocks[1, 5, :, None] * 128 + torch.arange(128)).flatten()
    slots = options["req_to_token"][2, positions[positions <= 880 + 5]]
    wanted = compiled.attention(q[5, None, 16:], keys[slots, 1:], values[slots, 1:], 128**-0.5)[0]
    assert relative_error(ours[5, 16:], wanted[0]) < TOLERANCE
    if not on_gpu:
        interpreter.repair(monkeypatch)
    for module in (flash_with_topk_idx, topk_sparse):
        without_autotuning(monkeypatch, module)
    assert agrees("indexer", lambda: flash_with_topk_idx.flash_prefill_with_topk_index(**options))
    assert agrees("attention", lambda: topk_sparse.flash_prefill_with_gqa_share_sparse(**given))
    if on_gpu:
        with plugin.suspended():
            assert relative_error(ours, topk_sparse.flash_prefill_with_gqa_share_sparse(**given)) < TOLERANCE
