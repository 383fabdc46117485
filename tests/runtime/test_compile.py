"""Every kernel compiles for every supported GPU, which needs none of them."""

import itertools
import re

import pytest
import torch

from keysieve.kernels.topk.launch import TopkVariant, topk_kernel
from keysieve.kernels.topk.plan import TopkPlan, every_plan, plan_topk
from keysieve.runtime import compiler
from keysieve.runtime.gpu import Gpu
from tests.processes import forked, output_of, python
from tests.runtime.compile_triton import compile_all, forced_instructions
from tests.runtime.sass import assert_waits_first, sass_of
from tests.sampling import EVERYTHING

OTHER_GPUS = [(8, 0), *[(8, 9), (10, 0), (12, 0)] * EVERYTHING]
PORTABLE_SHARED_BYTES, HOPPER_SHARED_BYTES = 99 << 10, 227 << 10
TRAINING = ("bwd_ds", "bwd_dq", "bwd_dkv", "kl_target", "kl_scores", "kl_backward")
TRAINING += "range_target", "range_scores", "bwd_dk", "block_sides", "block_kl_bwd"
KNOWN_TO_SPILL = "range_scores_kernel", "block_sides_kernel"  # docs/kernels.md says where
ATTENDING = "attention", "attention_by_group"
WITH_MMA = tuple(f"{name}_kernel" for name in ("block_score", "project_indexer", *ATTENDING, *TRAINING))


def launches_on(gpu):
    """Each plan that this GPU can get, with the rows that it takes."""
    plans = {
        plan for k in (16, 512, 1024, 2048, 4096) for hinted in (False, True) for plan in every_plan(gpu, k, hinted)
    }
    launches = {
        (plan._replace(outliers=None, release_early=False), "others" if plan.outliers else "all") for plan in plans
    }
    return sorted(launches | {(plan.outliers.plan, "outliers") for plan in plans if plan.outliers}, key=repr)


def one_of_each_kind(launches):
    """Plans of a kind share their code, and differ in sizes."""
    kinds = {
        (bool(plan.survivors), plan.guess, plan.hinted, plan.cluster > 1, plan.threads_per_sm, share): (plan, share)
        for plan, share in launches
    }
    return launches if EVERYTHING else list(kinds.values())


def spilled_bytes(plan, share):
    cubin, log = compiler.build(topk_kernel(plan, TopkVariant(), share).program, "sm_90a")
    assert_waits_first(plan.pdl, sass_of(cubin))
    assert "warning" not in log
    return int(re.search(r"(\d+) bytes spill stores", log)[1])


@pytest.mark.parametrize(("plan", "share"), one_of_each_kind(launches_on(Gpu((9, 0), 132))), ids=str)
@pytest.mark.slow
def test_each_tuned_topk_plan_compiles_without_spills(plan, share):
    assert spilled_bytes(plan, share) == 0


def count_compiled(programs, arch):
    options = compiler._options
    if int(compiler.nvrtc_version().split(".")[0]) >= 13:
        compiler._options = lambda *arguments: [*options(*arguments), "--Ofast-compile=max"]
    return sum(compiler.build(program, arch)[0][1:4] == b"ELF" for program in programs)


def assert_all_compile(kernels, arch):
    """Unoptimised is several times as fast. NVRTC keeps part of that setting, so it gets a process of its own."""
    assert forked(count_compiled, [kernel.program for kernel in kernels], arch).result() == len(kernels)


def test_no_source_depends_on_the_target():
    assert [path for path in compiler.ROOT.rglob("*.cu*") if "__CUDA_ARCH" in path.read_text("utf-8")] == []


def test_each_dtype_and_set_of_outputs_compiles():
    """The plans are tuned for an engine's call: fp32 scores, int32 arguments, positions and slots. Others may spill."""
    plan = plan_topk(Gpu((9, 0), 132), 1, 131072, 2048)
    kinds = ((torch.float32, True), (torch.bfloat16, False), (torch.float16, True))
    kernels = [
        topk_kernel(plan, TopkVariant(dtype, outputs, general, not general))
        for turn, outputs in enumerate(itertools.product((False, True), repeat=3))
        for dtype, general in (kinds if all(outputs) or EVERYTHING else [kinds[turn % 3]])
        if any(outputs)
    ]
    assert_all_compile(kernels, "sm_90a")


def test_outputs_that_are_not_asked_for_are_compiled_out():
    def stores(*outputs):
        cubin = compiler.build(topk_kernel(TopkPlan(128), TopkVariant(outputs=outputs)).program, "sm_90a")[0]
        return sass_of(cubin).count("STG")

    assert stores(True, False, False) < stores(True, True, False) < stores(True, True, True)


@pytest.mark.parametrize("capability", [(9, 0), *OTHER_GPUS])
def test_the_triton_kernels_compile_and_fit(capability):
    one_in = 1 if EVERYTHING else 4 if capability == (9, 0) else 99
    compiled = forked(compile_all, capability, one_in, TRITON_DISABLE_LINE_INFO="1").result()
    assert len({kernel["name"] for kernel in compiled}) == (40 if capability == (9, 0) else 36)
    for kernel in compiled:
        assert kernel["shared"] <= (HOPPER_SHARED_BYTES if capability == (9, 0) else PORTABLE_SHARED_BYTES), kernel
        assert (kernel["parameters"], kernel["scratch"]) == (kernel["packed"], 0), kernel
        assert kernel["mma"] == kernel["name"].endswith(WITH_MMA), kernel
        may_spill = KNOWN_TO_SPILL if capability == (9, 0) else ()
        assert kernel["name"].endswith(may_spill) or kernel["stack"] == 0, kernel


def test_the_forced_paths_triton_kernels_have_only_amperes_instructions():
    assert forked(forced_instructions).result() == {"paged_attention_kernel": [], "block_score_kernel": []}


SMALL = topk_kernel(TopkPlan(32), TopkVariant()).program


def test_eight_processes_share_one_empty_cache(tmp_path):
    racers = [forked(compiler.cubin_of, SMALL, "sm_90a", KEYSIEVE_CACHE_DIR=str(tmp_path / "new")) for _ in range(8)]
    assert {racer.result() for racer in racers} == {compiler.build(SMALL, "sm_90a")[0]}
    assert len(list((tmp_path / "new").iterdir())) == 1


def test_an_entry_is_reused_and_a_damaged_one_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("KEYSIEVE_CACHE_DIR", str(tmp_path))
    cubin = compiler.cubin_of(SMALL, "sm_90a")
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    for damaged in (whole[:-100], b"", whole[:500] + b"x" + whole[501:]):
        entry.write_bytes(damaged)
        assert compiler.cubin_of(SMALL, "sm_90a") == cubin
        assert entry.read_bytes() == whole
    assert compiler.cubin_of(SMALL, "sm_80") != cubin
    monkeypatch.setattr(compiler, "build", lambda *_: pytest.fail("compiled again"))
    assert compiler.cubin_of(SMALL, "sm_90a") == cubin


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "read-only").mkdir(mode=0o555)
    (tmp_path / "file").touch()  # stops root too
    for folder in ("read-only", "file/cache"):
        monkeypatch.setenv("KEYSIEVE_CACHE_DIR", str(tmp_path / folder))
        assert compiler.cubin_of(SMALL, "sm_90a").startswith(b"\x7fELF")


def test_a_compile_error_carries_the_log():
    with pytest.raises(RuntimeError, match=r"(?s)broken\.cu.*undeclared"):
        compiler.build(compiler.Program("broken", "__global__ void broken() { undeclared(); }"), "sm_90a")


def test_a_header_is_found_by_its_path_and_only_then_changes_the_cache_key():
    headers = compiler.included(SMALL.text)
    assert "kernels/topk/config.cuh" in headers
    assert "kernels/sm90/attention_fwd/config.cuh" not in headers


def test_importing_keysieve_needs_no_optional_library():
    blocked = (
        "import sys; sys.modules.update(dict.fromkeys(['typer', 'rich', 'matplotlib', 'safetensors', 'transformers']))"
    )
    assert output_of(python("-c", f"{blocked}; import keysieve; print(keysieve.topk.__name__)")) == "topk\n"
