"""`explain`."""

import re
from functools import partial

import pytest
import torch

import keysieve as ks
from keysieve.runtime import device as devices
from keysieve.runtime import driver
from keysieve.runtime.backends import HostFunction
from keysieve.runtime.gpu import Gpu
from keysieve.runtime.observe import observing
from tests.helpers import FP8, POISON, batch_of, ints, poisoned_selection


def selecting(heads=64, cache=None, rows=1, capacity=1024):
    batch, _ = batch_of([(rows, rows)], 64, capacity, ragged=False)
    q = torch.zeros(rows, heads, 128).to(FP8 if cache is None else cache.buffer.dtype)
    return q, torch.zeros(rows, heads), cache or ks.IndexCache.empty(2), batch, 256


def test_explain_compiles_launches_and_writes_nothing(device, monkeypatch):
    devices.gpu_of(torch.empty(0).device)  # the first look at a GPU asks it about a probe kernel
    monkeypatch.setattr(driver, "load", lambda *_: pytest.fail("a kernel was loaded"))
    out, cache = poisoned_selection(1, 256), ks.IndexCache.empty(2)
    found = ks.explain(ks.select_tokens, *selecting(), out=out)
    assert (found.operation, found.launches) == ("select_tokens", 0 if device == "reference" else 2)
    assert ks.explain(cache.write, torch.arange(3), torch.ones(3, 128)).operation == "IndexCache.write"
    assert all((buffer == POISON).all() for buffer in out)
    assert not cache.buffer.any()


def test_explain_names_the_kernels_and_why_not_faster_ones(tuned):
    assert ks.explain(ks.select_tokens, *selecting()).declined.keys() == {"sm90 pruned", "sm90 fused"}
    assert str(ks.explain(ks.select_tokens, *selecting(heads=80))).splitlines() == [
        "select_tokens takes the portable back end, with 2 kernel launches.",
        "  score: keysieve_token_score (CUDA), 1-row × 32-key tiles, 4 CTAs",
        "  select: keysieve_topk (CUDA), resident, 64 threads a row",
        "  Not sm90 pruned: it takes at most 64 heads, and q has 80.",
        "  Not sm90 fused: it takes 32 or 64 heads on the format fp8_index.",
        "  Not sm90: it takes at most 64 heads, and q has 80.",
    ]
    plain = ks.explain(ks.select_tokens, *selecting(cache=ks.IndexCache(torch.zeros(2, 64, 256).to(FP8)[..., :128])))
    assert plain.declined["sm90"] == "it takes pages whose keys lie end to end"
    filtered = ks.explain(ks.select_tokens, *selecting(rows=200, capacity=1 << 20))
    assert list(filtered.kernels) == ["sample", "find thresholds", "score", "select", "fallback"]
    pruned = ks.explain(ks.select_tokens, *selecting(rows=300, capacity=1 << 20))
    assert list(pruned.kernels)[2:6] == ["fold heads", "bound", "score lists", "score"]


def test_explain_shows_copies_and_rows_that_share_keys(tuned):
    assert ks.explain(ks.topk, torch.zeros(9, 2).T, 4).copies == ("scores",)
    q, cache, (batch, _) = torch.zeros(4, 2, 64).bfloat16(), ks.KVCache.empty(1, 64, 1, 64), batch_of([(9, 4)], 64)
    assert "rows share each read" in ks.explain(ks.paged_attention, q, cache, batch, scale=1.0).kernels["attend"]


def test_explain_raises_what_the_call_would_and_takes_only_operations():
    assert ks.explain(ks.topk, torch.zeros(1, 9), 4).declined["portable"] == "the tensors are on the CPU"
    with pytest.raises(ks.Unsupported, match="k is 5000"):
        ks.explain(ks.topk, torch.zeros(1, 9), 5000)
    for operation in (print, "topk", ks.IndexCache.empty(1).read):
        with pytest.raises(TypeError, match="one of keysieve's operations"):
            ks.explain(operation)
    assert ks.topk(torch.arange(3.0)[None], 1).positions.item() == 2


def test_it_answers_for_any_gpu_from_tensors_anywhere():
    arguments = ks.select_tokens, *selecting()
    assert ks.explain(*arguments, gpu="sm_90").backend == ks.explain(*arguments, gpu="sm_90a").backend == "sm90"
    assert (
        ks.explain(*arguments, gpu="sm_80").declined["sm90"]
        == "it needs WGMMA, TMA, clusters, PDL, FP8, which sm_80 lacks"
    )
    for name in ("sm_100", "sm_103", "sm_120"):
        assert ks.explain(*arguments, gpu=name).declined["sm90"] == f"it needs WGMMA, which {name} lacks"
    assert ks.explain(*arguments).backend == "reference"
    scores = torch.empty(1, 1 << 20, device="meta")
    assert "clusters of 16" in str(ks.explain(ks.topk, scores, 8, gpu="sm_90"))
    assert ks.explain(ks.topk, scores, 8, gpu="sm_120").declined == {
        "sm90": "its clusters have not been tested on sm_120"
    }
    with pytest.raises(ks.Unsupported, match="scores is on meta"):
        ks.topk(scores, 8)


@pytest.mark.parametrize(
    ("gpu", "error", "message"),
    [
        ("A100", ValueError, "gpu is 'A100'; it takes an architecture's name"),
        ("sm_75", ks.Unsupported, "sm_80 or later"),
        (80, TypeError, "gpu is a int"),
        ("sm_80", ks.Unsupported, "cache.buffer has dtype float32"),
    ],
)
def test_it_refuses_what_is_no_gpu_and_what_that_gpu_would(gpu, error, message):
    with pytest.raises(error, match=message):
        ks.explain(ks.select_tokens, *selecting(cache=ks.IndexCache(torch.zeros(2, 64, 128))), gpu=gpu)


def leaf(*shape, dtype=torch.bfloat16, trained=True):
    return torch.zeros(shape, dtype=dtype).requires_grad_(trained)


def latents(heads=16, keys=None, **options):
    cache = ks.LatentCache(leaf(64, 1, 576) if keys is None else keys)
    return partial(ks.sparse_attention, leaf(2, heads, 576), cache, ints(1, 2).repeat(2, 32), scale=0.1, **options)


def ranges(capacity, kv=0, **options):
    cache = ks.KVCache(leaf(1, 4, 1, kv), leaf(1, 4, 1, kv)) if kv else ks.LatentCache(leaf(1, 4, 576))
    batch = ks.Batch(torch.zeros(1, capacity // 4).int(), ints(capacity))
    return partial(ks.paged_attention, leaf(2, 2, cache.dim), cache, batch, scale=0.1, **options)


def blocks(size, dtype=torch.bfloat16):
    q, cache = leaf(2, 2, 128, dtype=dtype), ks.KVCache(*leaf(2, 1, 128, 1, 128, dtype=dtype))
    arguments = q, cache, ks.Batch(ints(0)[None], ints(9)), ints(0, 0)[:, None]
    return partial(ks.block_attention, *arguments, scale=0.1, block_size=size)


def loss(index=torch.bfloat16, keys=torch.bfloat16, trained=True, listed=True):
    student = leaf(2, 4, 16, dtype=index), leaf(2, 4), ks.IndexCache(leaf(4, 1, 16, dtype=index, trained=trained))
    teacher = leaf(2, 2, 16), ks.KVCache(*leaf(2, 4, 1, 1, 16, dtype=keys, trained=False))
    batch, slots = ks.Batch(ints(0, 1, 2, 3)[None], ints(4)), ints(0, 1).repeat(2, 1) if listed else None
    return partial(ks.indexer_loss, *student, *teacher, batch, slots, scale=0.1)


def latent_loss():
    student = leaf(2, 4, 128), leaf(2, 4), ks.IndexCache(leaf(4, 1, 128))
    teacher = leaf(2, 16, 576), ks.LatentCache(leaf(4, 1, 576)), ks.Batch(ints(0, 1, 2, 3)[None], ints(4))
    return partial(ks.indexer_loss, *student, *teacher, ints(0, 1).repeat(2, 1), scale=0.1)


def block_loss():
    student = leaf(2, 1, 16), None, ks.IndexCache(leaf(1, 128, 16))
    teacher = leaf(2, 2, 16), ks.KVCache(*leaf(2, 1, 128, 1, 16)), ks.Batch(ints(0)[None], ints(9))
    return partial(ks.indexer_loss, *student, *teacher, ints(0, 0)[:, None], scale=0.1, block_size=128)


def warm_up(kv):
    student = leaf(16, 4, 16), leaf(16, 4), ks.IndexCache(leaf(16, 1, 16))
    cache = ks.KVCache(*leaf(2, 16, 1, 1, 64, trained=False)) if kv else ks.LatentCache(leaf(16, 1, 576))
    batch = ks.Batch(torch.arange(16)[None], ints(16))
    return partial(ks.indexer_loss, *student, leaf(16, 16, cache.dim), cache, batch, scale=0.1)


# The back end of the backward pass on an H100, and a word of why the one before it declines.
TRAINING = {
    "latents": (latents, "sm90", ""),
    "64 heads": (lambda: latents(64), "sm90", ""),
    "frozen keys": (lambda: latents(keys=leaf(64, 1, 576, trained=False)), "sm90", ""),
    "a frozen window": (lambda: latents(extra=(ks.LatentCache.empty(1, 4, 576), ints(0, 1)[:, None])), "sm90", ""),
    "FP8 keys": (lambda: latents(keys=ks.LatentCache.empty(1).buffer), "sm90", ""),
    "many heads": (lambda: latents(144), "torch", "1 to 128 heads"),
    "a window": (lambda: ranges(9000, window=128), "sm90", ""),
    "a long range": (lambda: ranges(9000), "portable", "at most 8,192 keys"),
    "grouped ranges": (lambda: ranges(9000, kv=64), "portable by block", "128 dims"),
    "grouped ranges of 128 dims": (lambda: ranges(9000, kv=128), "sm90 by range", "blocks of 128"),
    "blocks": (lambda: blocks(128), "sm90", ""),
    "fp16 blocks": (lambda: blocks(128, torch.half), "portable by block", "bf16"),
    "small blocks": (lambda: blocks(31), "portable", "at least 32 keys"),
    "merging": (lambda: partial(ks.merge_states, leaf(2, 2, 2, 8), torch.zeros(2, 2, 2)), "torch", ""),
    "the loss": (loss, "portable", ""),
    "the loss on latents": (latent_loss, "sm90 by list", ""),
    "the loss on blocks": (block_loss, "portable by block", ""),
    "the loss over all keys": (lambda: loss(listed=False), "portable", ""),
    "the loss by tile": (lambda: warm_up(kv=True), "portable by tile", "lists of"),
    "the loss on latents by tile": (lambda: warm_up(kv=False), "sm90", ""),
    "the loss on frozen index keys": (lambda: loss(trained=False), "portable", ""),
    "the loss in fp16": (lambda: loss(index=torch.half), "torch", "bf16 index keys"),
    "the loss on FP8 keys": (lambda: loss(keys=FP8), "torch", "format e4m3"),
}


@pytest.mark.parametrize("name", TRAINING)
def test_it_names_the_kernels_that_training_launches(monkeypatch, name):
    make, backend, why = TRAINING[name]
    call = make()
    found = ks.explain(call.func, *call.args, gpu="sm_90", **call.keywords)
    assert found.backward.backend == backend
    assert why in [*found.backward.declined.values(), ""][-1 - bool(why)]

    def note(planned, _):
        launched.extend(launch.kernel.name for _, launch, _ in planned.choice.steps if launch)
        return isinstance(planned.choice.prepared, HostFunction)

    def assert_launched(explanation):
        named = set(re.findall(r"(\w+) \((?:CUDA|Triton)\)", " ".join(explanation.kernels.values())))
        assert (named, explanation.launches) == (set(launched), len(launched))
        launched.clear()

    launched = []
    monkeypatch.setattr(devices, "gpu_of", lambda _: Gpu((9, 0), 132))
    with observing(note):
        result = call()
        assert_launched(found)
        (result if isinstance(result, torch.Tensor) else result.out).sum().backward()
        assert_launched(found.backward)


def test_there_is_a_backward_pass_only_where_autograd_would_follow():
    call = latents()
    explained = partial(ks.explain, call.func, *call.args, **call.keywords)
    assert explained().backward.backend == "reference"
    assert list(explained(gpu="sm_90").backward.kernels) == ["sort", "dQ", "dKV", "convert"]
    assert list(explained(gpu="sm_80").backward.kernels) == ["dS", "dQ", "dKV", "convert"]
    assert "sparse_attention's backward pass takes the portable back end" in str(explained(gpu="sm_80"))
    assert explained(out=ks.AttentionState(lse=torch.empty(2, 16))).backward is None
    with torch.no_grad():
        assert explained().backward is None
