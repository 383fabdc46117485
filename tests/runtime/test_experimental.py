"""A kernel that has not been run on a GPU is used only on request."""

import pytest
import torch

import keysieve as ks
from keysieve.attention.paged import api as attention
from keysieve.indexer.blocks import api as indexer
from tests.helpers import ints

OPERATIONS = {
    "block_scores": (lambda q, index, _, batch: ks.block_scores(q, index, batch), [[[16.0]]]),
    "select_blocks": (lambda q, index, _, batch: ks.select_blocks(q, index, batch, 2), [[[0, -1]]]),
    "paged_attention": (lambda q, _, kv, batch: ks.paged_attention(q, kv, batch, scale=1).lse, [[16.0]]),
    "block_attention": (
        lambda q, _, kv, batch: ks.block_attention(q, kv, batch, batch.page_table[None], scale=1).lse,
        [[16.0]],
    ),
}


@pytest.fixture
def inputs(kernels, monkeypatch):
    monkeypatch.delenv("KEYSIEVE_EXPERIMENTAL")
    for module, launch in ((indexer, "launch_block_scores"), (attention, "launch_paged")):
        monkeypatch.setattr(module, launch, lambda *_: pytest.fail("the kernel was launched"))
    ones = torch.ones(1, 1, 16, dtype=torch.bfloat16)
    return ones, ks.IndexCache(ones), ks.KVCache(ones[None], ones[None]), ks.Batch(ints(0)[None], ints(1))


@pytest.mark.parametrize("name", OPERATIONS)
def test_by_default_a_gpu_runs_the_reference_and_says_so(inputs, monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    call, wanted = OPERATIONS[name]
    with pytest.warns(UserWarning, match=f"{name} runs the slow PyTorch reference.*KEYSIEVE_EXPERIMENTAL=1"):
        assert call(*inputs).tolist() == wanted


@pytest.mark.parametrize("name", OPERATIONS)
def test_capturing_the_reference_is_refused(inputs, monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match=f"{name} .* cannot capture.*KEYSIEVE_EXPERIMENTAL=1"):
        OPERATIONS[name][0](*inputs)
