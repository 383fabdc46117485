"""The plugin inside the released vLLM, through its own loader, on CPU tensors. `make test-engines` runs it."""

import importlib
import importlib.metadata
import inspect
import sys
import types

import pytest
import torch

import keysieve as ks
from keysieve.integrations.engines.vllm import HOOKS
from tests.compat import problems
from tests.helpers import FP8, batch_of, filled, ints
from tests.integrations.engines.loading import load_plugin


def stand_in_for_the_flashmla_library():
    """It needs a GPU driver to load. vLLM's own Python over it then imports, signatures and all."""
    sys.modules["vllm._flashmla_C"] = types.ModuleType("vllm._flashmla_C")
    interface = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")
    for name in ("flash_mla_with_kvcache", "flash_mla_sparse_fwd"):
        setattr(importlib.import_module("vllm.v1.attention.ops.flashmla"), name, getattr(interface, name))


@pytest.fixture(scope="module")
def replaced():
    def load():
        stand_in_for_the_flashmla_library()
        importlib.import_module("vllm.plugins").load_general_plugins()

    return load_plugin("vllm", load)


def test_the_loader_finds_the_plugin_and_every_hook_point(replaced):
    assert replaced == [f"keysieve replaced {hook.target} ({hook.stage})" for hook in HOOKS]


def test_the_adapters_have_vllms_signatures(replaced):
    from vllm import _custom_ops
    from vllm.utils import deep_gemm

    from keysieve.compat import deep_gemm as our_deep_gemm
    from keysieve.compat import vllm as our_ops

    pairs = [(deep_gemm, our_deep_gemm, name) for name in ("fp8_fp4_mqa_logits", "get_paged_mqa_logits_metadata")]
    for theirs, ours, name in [*pairs, (_custom_ops, our_ops, "top_k_per_row_prefill")]:
        assert list(inspect.signature(getattr(ours, name)).parameters) == list(
            inspect.signature(getattr(theirs, name)).parameters
        )


def test_vllms_own_indexer_selects_through_us_in_decode_and_prefill(replaced, monkeypatch):
    from vllm.model_executor.layers import sparse_attn_indexer as layer
    from vllm.models.deepseek_v32.attention import sparse_attn_indexer
    from vllm.v1.attention.backends.mla import indexer

    batch, rows = batch_of([(300, 2), (90, 2), (200, 5), (70, 3)], 64)
    cache, table = filled(ks.IndexCache.empty(20, 64)), batch.page_table
    q, weights, out = (
        torch.randn(rows, 32, 128).to(FP8),
        torch.randn(rows, 32),
        torch.zeros(rows + 2, 80, dtype=torch.int32),
    )
    decode = indexer.DeepSeekV32IndexerDecodeMetadata(
        table[:2], ints(299, 300, 89, 90).view(2, 2), ints(2, 2), False, None
    )
    starts, ends = ints(*[0] * 5, *[200] * 3), ints(196, 197, 198, 199, 200, 268, 269, 270)
    chunks = [  # the engine may cut a run of requests anywhere
        indexer.DeepseekV32IndexerPrefillChunkMetadata(
            table[2:], starts[first:end], ends[first:end], ints(0, 200, 270), None, 270, 200, 4 + first, 4 + end, 2
        )
        for first, end in ((0, 2), (2, 8))
    ]
    prefill = indexer.DeepseekV32IndexerPrefillMetadata(chunks)
    step = indexer.DeepseekV32IndexerMetadata(batch.lengths, 300, torch.arange(rows), 2, 4, 2, 8, decode, prefill)
    context = types.SimpleNamespace(attn_metadata={"layer": step})
    monkeypatch.setattr(layer, "get_forward_context", lambda: context)
    sparse_attn_indexer(
        q,
        "layer",
        cache.buffer[:, :, 0],
        q,
        None,
        None,
        weights,
        128,
        "ue8m0",
        80,
        128,
        320,
        999,
        out,
        True,
        False,
        False,
        "",
    )
    assert torch.equal(out[:rows], ks.select_tokens(q, weights, cache, batch, 80).positions)
    assert context.attn_metadata["layer"] is step


def test_prefill_top_k(replaced):
    from vllm.model_executor.layers.indexer_topk import get_indexer_topk

    out = torch.zeros(1, 2, dtype=torch.int32)
    get_indexer_topk("auto").forward_prefill(torch.tensor([[9.0, 1, 5, 3, 8]]), ints(1), ints(4), out, 2)
    assert out.tolist() == [[1, 2]]


def test_attention(replaced):
    from vllm.v1.attention.backends.mla import flashmla_sparse as backend

    options, layer = problems.decode_options(656, heads=8), types.SimpleNamespace(softmax_scale=576**-0.5)
    q, buffer, indices = options["q"], options["k_cache"], options["indices"]
    wanted = ks.sparse_attention(q.flatten(0, 1), ks.LatentCache(buffer), indices.flatten(0, 1), scale=576**-0.5).out
    unpadded, _ = backend.FlashMLASparseImpl._fp8_flash_mla_kernel(layer, q, buffer[:, :, 0], indices, None)
    assert torch.equal(unpadded.flatten(0, 1), wanted)
    assert torch.equal(backend.flash_mla_with_kvcache(tile_scheduler_metadata=None, **options)[0], unpadded)
    out, _, lse = backend.flash_mla_sparse_fwd(**problems.prefill_options(False, heads=8))
    assert (out.shape, lse[1].tolist()) == ((3, 8, 512), [torch.inf] * 8)
