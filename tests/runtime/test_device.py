"""What we take for granted of a GPU, its driver and the compiler."""

from types import SimpleNamespace

import pytest
import torch

import keysieve as ks
from benchmarks.traffic import Traffic
from keysieve.compat import deep_gemm
from keysieve.kernels.sm90.attention_fwd.plan import Entries, plan_hopper
from keysieve.kernels.topk.plan import every_plan
from keysieve.runtime import compiler, driver
from keysieve.runtime import device as devices
from keysieve.testing.presets import PRESETS
from tests.helpers import FP8, batch_of, kernels_of
from tests.runtime.test_compile import SMALL


def hopper_with(monkeypatch, multiprocessors, clusters):
    properties = SimpleNamespace(major=9, minor=0, multi_processor_count=multiprocessors, L2_cache_size=50 << 20)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(driver, "version", lambda: (99, 0))
    monkeypatch.setattr(driver, "clusters_that_fit", lambda size, *_: clusters.get(size, multiprocessors // size))
    return devices._gpu.__wrapped__(torch.device("cuda", 0), "")


@pytest.mark.parametrize(
    ("multiprocessors", "clusters", "widest"),
    [(132, {8: 16, 16: 0}, 8), (60, {8: 3, 16: 1}, 8), (16, {8: 0, 16: 0}, 1)],
)
def test_plans_ask_for_no_more_clusters_than_the_driver_fits(monkeypatch, multiprocessors, clusters, widest):
    plans = every_plan(hopper_with(monkeypatch, multiprocessors, clusters), 2048, False)
    assert max(plan.cluster for plan in plans) == widest
    for outliers in (plan.outliers for plan in plans if plan.outliers):
        assert 0 < outliers.clusters <= clusters[outliers.plan.cluster]


@pytest.mark.parametrize(("rows", "splits"), [(15, 8), (16, 6), (18, 5), (23, 4), (31, 3), (40, 2), (66, 2), (67, 1)])
def test_attentions_clusters_all_run_in_one_wave(monkeypatch, rows, splits):
    gpu = hopper_with(monkeypatch, 132, {2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 8: 15, 16: 7})  # as an H100 answers
    assert plan_hopper(gpu, Entries(9, 8, latent=True), rows, 64, 1, 2048)[1:] == (splits, splits)


@pytest.mark.parametrize("model", PRESETS)
def test_free_sms_ask_for_no_wide_cluster_and_at_most_one_other_kernel(tuned, model):
    def kernels():
        return set().union(*(kernels_of(call, at_any_size=True) for call in Traffic(model).first_steps()))

    warmed = kernels()
    assert ks.leave_sms_free(32) == 0
    beside = kernels()
    selections = 2 if getattr(PRESETS[model], "candidates", 0) else 1
    assert len(beside - warmed) <= selections  # top-k's outliers, in narrower clusters
    assert max(kernel.cluster for kernel in beside) == 8


def test_persistent_blocks_keep_off_the_free_sms(tuned):
    (batch, _), q = batch_of([(9, 1)], 64, 1 << 16), torch.zeros(1, 64, 128).to(FP8)
    arguments = ks.index_scores, q, torch.zeros(1, 64), ks.IndexCache.empty(1), batch
    total = devices.gpu_of(q.device).multiprocessors
    ks.leave_sms_free(32)
    assert f" {total - 32} persistent CTAs" in str(ks.explain(*arguments))
    assert ks.leave_sms_free(total // 2 + 1) == 32
    with pytest.raises(ks.Unsupported, match="at most half"):
        ks.explain(*arguments)


def test_deep_gemms_count_is_of_the_other_sms(monkeypatch):
    monkeypatch.setattr(devices, "current_multiprocessors", lambda: 132)
    for count, wanted in ((100, 100), (0, 132)):
        deep_gemm.set_num_sms(count)
        assert (deep_gemm.get_num_sms(), devices.free_sms) == (wanted, 132 - wanted)


def test_the_driver_counts_clusters(hopper):
    gpu = devices.gpu_of(torch.empty(0).device)
    assert 0 < 16 * gpu.clusters_of_16 <= 8 * gpu.clusters_of_8 <= gpu.multiprocessors


@pytest.mark.parametrize(("version", "nvrtc", "needed"), [((11, 8), "11.8.89", 12), ((12, 9), "13.0.88", 13)])
def test_a_driver_that_is_too_old_is_refused(version, nvrtc, needed):
    with pytest.raises(ks.Unsupported, match=rf"driver is for CUDA {version[0]}\.{version[1]}; .* CUDA {needed}\.0"):
        devices.check_driver(version, nvrtc)
    devices.check_driver((needed, 0), nvrtc)


def test_a_patch_release_of_nvrtc_has_its_own_cache_entries(tmp_path, monkeypatch):
    assert compiler.nvrtc_version().count(".") == 2
    monkeypatch.setenv("KEYSIEVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "build", lambda *_: (b"code", ""))
    for version in ("13.0.48", "13.0.88", "13.0.48"):
        monkeypatch.setattr(compiler, "nvrtc_version", lambda version=version: version)
        compiler.cubin_of(SMALL, "sm_90a")
    assert len(list(tmp_path.iterdir())) == 2
