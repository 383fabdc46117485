"""Prefill selection against SGLang's own method, which gathers the keys and scores them with a stand-in."""

import itertools
import types

import pytest
import torch

import keysieve as ks
from keysieve.compat import deep_gemm
from keysieve.integrations.engines import plugin
from tests.helpers import FP8, batch_of, filled
from tests.integrations.engines.vllm.compiled import cp_gather_indexer_k_quant_cache, scores

REQUESTS, K = [(200, 5), (20, 20), (132, 7)], 32  # the engine wants rows of whole vectors, as DeepGEMM gives
MODULE = "sglang.srt.layers.attention.dsa.dsa_indexer"


class OnDeviceZero(torch.Tensor):
    """The engine insists on a device with an index."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = torch.device("cpu", 0)


def pool_of(cache):
    def gather(layer, lengths, table, total, longest):
        keys, scales = torch.empty(total, 128, dtype=FP8), torch.empty(total, 4, dtype=torch.uint8)
        cp_gather_indexer_k_quant_cache(cache.buffer, keys, scales, table, [0, *lengths.cumsum(0)])
        return keys, scales

    return types.SimpleNamespace(
        index_page_size=64,
        get_index_k_scale_buffer=gather,
        get_index_k_with_scale_buffer=lambda layer_id: cache.buffer.flatten(1),
    )


def indexer_of(split, **fields):
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

    def logits(q, kv, weights, starts, ends):
        if q.is_cuda:  # scores from fp64 would break near ties the other way
            return deep_gemm.fp8_mqa_logits(q, kv, weights, starts, ends)
        return torch.stack([scores(*row, kv[0].float() * kv[1][:, None]) for row in zip(q, weights, strict=True)])

    made = object.__new__(Indexer)
    vars(made).update(dict.fromkeys(("linear_gate", "sampled_prefill_topk", "logits_with_pp_recv")))
    vars(made).update(index_topk=K, num_init_tokens=0, num_local_tokens=0, _mqa_logits=logits)
    vars(made).update(fields, _indexer_tp_split=lambda **_: split)
    return made


def step_of(batch, method):
    """The rows' ranges and requests are the engine's own."""
    from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata, TopkTransformMethod
    from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    lengths = batch.lengths.long()
    forward = types.SimpleNamespace(
        forward_mode=ForwardMode.EXTEND, batch_size=len(REQUESTS), seq_lens_cpu=lengths.cpu()
    )
    forward.extend_seq_lens_cpu = [new for _, new in REQUESTS]
    backend = types.SimpleNamespace(device="cpu", dsa_fp4_index_k=False)
    with torch.device("cpu"):
        bounds, requests, _ = DeepseekSparseAttnBackend._cal_indexer_k_start_end(backend, forward)
    starts, ends, requests = (tensor.to(lengths.device) for tensor in (*bounds, requests))
    step = types.SimpleNamespace(
        **dict.fromkeys(("indexer_logical_page_table", "indexer_k_start_cpu", "shard_q_bounds")),
        real_page_table=batch.page_table,
        page_size=64,
        prefill_cp_sharded=False,
        cu_seqlens_q=batch.query_starts,
        indexer_k_start_end=(starts, ends),
        indexer_seq_lens=lengths,
        indexer_seq_lens_cpu=lengths.cpu(),
        dsa_seqlens_expanded=ends - starts,
        token_to_batch_idx=requests,
        topk_indices_offset=starts if method == "RAGGED" else None,
    )
    return forward, DSAIndexerMetadata(step, TopkTransformMethod[method])


def gather_own_rows(chosen, sizes, output):
    output[sizes[0] : sizes[0] + sizes[1]] = chosen


@pytest.mark.parametrize(
    ("method", "share", "forced"),
    [*itertools.product(("PAGED", "RAGGED"), (None, "gathered", "kept"), (0,)), ("PAGED", None, 2)],
)
def test_it_selects_what_the_engine_does(replaced, agrees, on_gpu, monkeypatch, method, share, forced):
    """The engine's method ends in its top-k, which is our `topk` stage: test_against_peers.py compares those two."""
    from sglang.srt.layers.attention.dsa.dsa_indexer import _IndexerTpSplit

    (batch, rows), cache = batch_of(REQUESTS, 64), filled(ks.IndexCache.empty(12, 64))
    monkeypatch.setattr(f"{MODULE}.get_token_to_kv_pool", lambda: pool_of(cache))
    monkeypatch.setattr(f"{MODULE}.dsa_shards_index_k", lambda: False)
    monkeypatch.setattr(f"{MODULE}.mqa_logits_should_chunk", lambda **_: (False, 0))
    group = types.SimpleNamespace(all_gatherv=gather_own_rows)
    split = share and _IndexerTpSplit(group, 3, 28, [3, 25, 4], share == "gathered")
    indexer, (forward, metadata) = indexer_of(split, num_local_tokens=forced), step_of(batch, method)
    q, weights = torch.randn(rows + 2, 32, 128).to(FP8), torch.randn(rows + 2, 32, 1)  # with two rows of padding

    their_q = q if on_gpu else q.as_subclass(OnDeviceZero)
    with plugin.suspended("indexer"):
        theirs = indexer._get_topk_ragged(forward, 0, their_q, weights, metadata)
    before = replaced.calls.copy()
    ours = indexer._get_topk_ragged(forward, 0, their_q if forced else q, weights, metadata)
    assert torch.equal(ours, theirs)
    assert (theirs[27] >= 0).all()
    assert [key[:2] for key in (replaced.calls - before).elements() if key[0] == "indexer"] == [
        ("indexer", "refused" if forced else "served")
    ]
    assert forced or agrees("indexer", lambda: indexer._get_topk_ragged(forward, 0, their_q, weights, metadata))
