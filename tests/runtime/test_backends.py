"""Features, and the chooser."""

import torch

import keysieve as ks
from keysieve.ops.queries.quantize import QUANTIZE_QUERIES
from keysieve.runtime import device as devices
from keysieve.runtime.gpu import ARCHITECTURES, Gpu
from tests.helpers import batch_of, kernels_of
from tests.runtime import toy_backend


def test_a_back_end_for_another_architecture_takes_one_module_and_one_registration(tuned, monkeypatch):
    monkeypatch.setattr(QUANTIZE_QUERIES, "backends", [toy_backend.BACKEND, *QUANTIZE_QUERIES.backends])

    def explained(gpu, heads=4):
        return ks.explain(ks.quantize_index_queries, torch.ones(3, heads, 8), torch.ones(3, heads), gpu=gpu)

    assert (explained("sm_100").backend, explained("sm_100").kernels) == ("toy", {"mark": "toy_kernel (Triton)"})
    assert [explained(*case).declined["toy"] for case in (("sm_89",), ("sm_120",), ("sm_90",), ("sm_100", 2))] == [
        "it needs TMA, which sm_89 lacks",
        "it needs 200 KiB of shared memory, more than sm_120 has",
        "it is for Blackwell",
        "it takes 4 heads",
    ]
    if tuned == "emulated":
        monkeypatch.setattr(devices, "gpu_of", lambda _: Gpu.named("sm_100"))
        assert (ks.quantize_index_queries(torch.ones(3, 4, 8), torch.ones(3, 4))[1] == 7).all()


def test_shared_kernels_use_only_the_features_that_they_were_tested_with():
    hopper = Gpu.named("sm_90")
    features = hopper.architecture.features
    assert all(map(hopper.uses, features))
    assert hopper.large_smem
    for gpu in [hopper._replace(portable=True), *(Gpu(one, 99) for one in ARCHITECTURES if one != (9, 0))]:
        assert list(filter(gpu.uses, features)) == ["FP8"] * (gpu.capability in ((8, 9), (12, 0)))
        assert not gpu.large_smem
    assert [one for one in features if not hopper._replace(clusters_of_8=0).uses(one)] == ["clusters"]


def test_a_back_end_that_declines_a_size_leaves_no_copy_to_the_next(tuned):
    """Hopper's kernel would write a copy of this `out`, and copying that back would undo the Triton kernel's result."""
    cache, q = ks.KVCache.empty(1, 64, 1, 64), torch.zeros(4, 2, 64).bfloat16()
    cache.v.fill_(3)
    out = ks.AttentionState(torch.zeros(4, 2, 65)[..., 1:], torch.zeros(4, 2))

    def attend(rows, function=ks.paged_attention, *before):
        some, batch = ks.AttentionState(out.out[:rows], out.lse[:rows]), batch_of([(9, rows)], 64, ragged=False)[0]
        return function(*before, q[:rows], cache, batch, scale=1.0, out=some)

    alone, together = (attend(rows, ks.explain, ks.paged_attention) for rows in (1, 4))
    assert (alone.backend, alone.copies, together.backend, together.copies) == ("sm90", ("out.out",), "portable", ())
    assert "share each read" in together.declined["sm90"]
    assert ((attend(4).out - 3).abs() < 0.05).all()
    assert kernels_of(lambda: attend(4)) <= kernels_of(lambda: attend(1), at_any_size=True)
