"""A kernel that no GPU has run is taken only on request."""

import pytest
import torch

import keysieve as ks
from tests import calls
from tests.calls import bf16, int_zeros, zeros
from tests.helpers import ints

REFUSED = {
    "a tail": lambda: ks.block_attention(**calls.listed(), tail="own"),
    "latents found through a page table": lambda: ks.paged_attention(
        bf16(2, 4, 576), ks.LatentCache.empty(1), calls.batch(), scale=0.1
    ),
    "plain e4m3 latents": lambda: ks.sparse_attention(
        bf16(2, 4, 576), ks.LatentCache.empty(1, width=576, format="e4m3"), int_zeros(2, 4), scale=0.1
    ),
    "the format fp8_nope": lambda: ks.LatentCache.empty(1, format="fp8_nope").write(ints(0), zeros(1, 512)),
    "the format mxfp4_index": lambda: ks.index_scores(
        **calls.tokens() | {"cache": ks.IndexCache.empty(1, format="mxfp4_index")}
    ),
    "candidate blocks": lambda: ks.select_tokens(**calls.tokens(), k=4, candidates=int_zeros(2, 2)),
}


@pytest.fixture(autouse=True)
def _by_default(monkeypatch):
    monkeypatch.delenv("KEYSIEVE_UNTRIED")


@pytest.mark.parametrize("what", REFUSED)
def test_a_call_that_has_only_such_kernels_is_refused(kernels, what):
    with pytest.raises(ks.Unsupported, match=f"{what} has never been run on a GPU, and takes KEYSIEVE_UNTRIED=1"):
        REFUSED[what]()


@pytest.mark.parametrize(("heads", "dtype"), [(16, torch.uint8), (32, torch.float8_e4m3fn)])
def test_other_calls_keep_the_kernels_that_have_run(tuned, heads, dtype):
    cache = ks.IndexCache.empty(1, dtype=dtype)
    found = ks.explain(ks.index_scores, bf16(2, heads, 128), zeros(2, heads), cache, calls.batch())
    assert (found.backend, "KEYSIEVE_UNTRIED" in found.declined["sm90"]) == ("portable", True)
    assert ks.explain(ks.LatentCache.empty(1).write, ints(0), zeros(1, 512), rope=zeros(1, 64)).backend == "torch"
    assert ks.explain(calls.batch().new_slots, 2, 4).backend == "torch"
