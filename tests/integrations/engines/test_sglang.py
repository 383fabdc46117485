"""The plugin inside the released SGLang, through its own loader, on CPU tensors. `make test-engines` runs it."""

import importlib
import importlib.util
import math
import sys
from unittest import mock

import pytest
import torch

from keysieve.compat import deep_gemm, flash_mla, sglang
from keysieve.integrations.engines.sglang import HOOKS
from tests.compat import problems
from tests.helpers import ints
from tests.integrations.engines.loading import load_plugin


@pytest.fixture(scope="module")
def replaced():
    def load():
        if not importlib.util.find_spec("flash_mla"):  # a wheel of GPU code, which SGLang's wrappers import
            sys.modules["flash_mla"] = sys.modules["flash_mla.flash_mla_interface"] = mock.MagicMock(
                FlashMLASchedMeta=int
            )
        importlib.import_module("sglang.srt.plugins").load_plugins()

    return load_plugin("sglang", load)


def test_the_loader_finds_the_plugin_and_every_hook_point(replaced):
    assert replaced == [f"keysieve replaced {hook.target} ({hook.stage})" for hook in HOOKS]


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
    from sglang.kernels.ops.attention.minimax_sparse.decode.flash_with_topk_idx import flash_decode_with_topk_idx
    from sglang.kernels.ops.attention.minimax_sparse.prefill.flash_with_topk_idx import flash_prefill_with_topk_index
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

    arguments, longest = problems.paged_logits()
    got = Indexer._paged_mqa_logits(None, *arguments, None, longest, clean_logits=True)
    assert torch.equal(got, deep_gemm.fp8_paged_mqa_logits(*arguments, None, longest, True))
    for theirs, decode in ((flash_decode_with_topk_idx, True), (flash_prefill_with_topk_index, False)):
        options = problems.minimax_options(128, decode)
        assert torch.equal(theirs(**options)[1], getattr(sglang, theirs.__name__)(**options)[1])


def test_attention_through_sglangs_backend(replaced):
    from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend as Backend

    options = problems.decode_options(656, heads=8) | {"tile_scheduler_metadata": None}
    got = Backend._call_flash_mla_with_kvcache(None, **options, kv_format="V32")
    assert torch.equal(got[0], flash_mla.flash_mla_with_kvcache(**options)[0])
    options = problems.prefill_options(True, heads=8)
    (out, _, lse), wanted = (
        Backend._call_flash_mla_sparse_fwd(None, **options),
        flash_mla.flash_mla_sparse_fwd(**options),
    )
    assert torch.equal(out, wanted[0])
    torch.testing.assert_close(lse * math.log(2), wanted[2])
