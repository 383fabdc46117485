"""Every route through a pipeline keeps PTX's ordering rules, and the emulator notices when one does not.

No test here has cases, so that none is left out of CI's sample.
"""

import re
import shutil

import pytest
import torch

import keysieve as ks
from keysieve.kernels.sm90.attention_fwd import plan as attention
from keysieve.kernels.sm90.attention_fwd.by_block import plan as by_block
from keysieve.kernels.sm90.token_scores import plan as scoring
from keysieve.runtime import compiler, device
from tests.conftest import emulate
from tests.emulator import fibres
from tests.helpers import batch_of, filled, replan
from tests.ops.attention import test_paged as paged
from tests.ops.attention import test_sparse as sparse
from tests.ops.select_tokens.test_tokens import checked_scores

TMA_AFTER_LOADS = "TMA overwrites bytes that threads have used, with no fence"
MMA_AFTER_STORES = "WGMMA or TMA reads bytes that threads have written, with no fence"


@pytest.fixture
def breaking(request, monkeypatch, tmp_path):
    """Runs a call as it is, and then expects a fault from a copy of the kernels with one edit."""
    emulate(request, monkeypatch, portable=False)
    torch.manual_seed(0)

    def recompile():
        compiler._source.cache_clear(), fibres.build.cache_clear()

    def check(call, path, right, wrong, fault):
        call()
        shutil.copytree(compiler.ROOT, tmp_path, ignore=shutil.ignore_patterns("*.py", "*.pyc"), dirs_exist_ok=True)
        text = (tmp_path / path).read_text()
        assert text.count(right) == 1
        (tmp_path / path).write_text(text.replace(right, wrong))
        monkeypatch.setattr(compiler, "ROOT", tmp_path)
        recompile()
        with pytest.raises(AssertionError, match=fault):
            call()

    yield check
    recompile()


def score_on_one_block(monkeypatch, page_size=64, format="fp8_index"):
    """A decode step whose tiles go round the pipeline."""
    replan(monkeypatch, scoring, _TILES_PER_CTA=999)
    batch, rows = batch_of([(900, 1)], page_size, ragged=False)
    cache = filled(ks.IndexCache.empty(batch.page_table.numel(), page_size, format=format))
    q, weights = ks.quantize_index_queries(torch.randn(rows, 32, 128).bfloat16(), torch.randn(rows, 32))
    return lambda: checked_scores(q, weights, cache, batch)


def attend_on_one_block(kind, heads):
    q, cache, slots = sparse.problem(kind, 1, heads, 330)
    return lambda: sparse.checked(q, cache, slots, num_splits=1, batch_invariant=True)


def without_fence(where):
    right = f"if constexpr (FENCE == Fence::{where}) ptx::fence_proxy_async();"
    return "kernels/include/pipeline.cuh", right, ""


def test_the_scorer_fences_its_loads_of_the_scales(breaking, monkeypatch):
    breaking(score_on_one_block(monkeypatch), *without_fence("before_arriving"), TMA_AFTER_LOADS)


def test_a_wrong_route_is_noticed(breaking):
    wrong = "kernels/sm90/attention_fwd/storage.cuh", "Route::tma_to_loads", "Route::tma_to_mma"
    breaking(attend_on_one_block("656", 8), *wrong, TMA_AFTER_LOADS)


def test_a_relay_fences_gathered_keys(breaking, monkeypatch):
    breaking(score_on_one_block(monkeypatch, page_size=20), *without_fence("before_arriving"), MMA_AFTER_STORES)


def test_a_relay_fences_what_it_loads_and_stores(breaking, monkeypatch):
    breaking(score_on_one_block(monkeypatch, format="mxfp4_index"), *without_fence("before_arriving"), "with no fence")


def test_consumers_fence_copies_that_were_in_flight(breaking):
    breaking(attend_on_one_block("576", 8), *without_fence("after_waiting"), MMA_AFTER_STORES)


def test_every_phase_of_an_mbarrier_is_waited_for(breaking, monkeypatch):
    replan(monkeypatch, attention, rows_at_once=lambda *_: 1)
    wrong = "kernels/sm90/attention_fwd/persistent/pv.cuh", "if (tile <= 0) s.s_ready.wait(iter);", ""
    breaking(attend_on_one_block("576", 64), *wrong, "before any wait for its last phase")


def test_no_copy_is_left_in_flight_for_a_tile_that_does_not_exist(breaking, monkeypatch):
    """Nine picks of one block: the second warpgroup has a tile in the first round alone."""
    replan(monkeypatch, by_block, LEAST_ROWS=1, LEAST_ROWS_PER_REQUEST=0, CTAS_PER_SM=1)
    monkeypatch.setattr(device, "gpu_of", lambda _: device.Gpu((9, 0), 1))
    q, cache, batch = paged.problem("bf16", [(140, 9)], 16)
    blocks = torch.tensor([0, 1]).expand(9, 1, 2)
    wrong = "kernels/sm90/attention_fwd/by_block/attend.cu", "run.has_tile(next)", "next < run.end"
    breaking(lambda: paged.checked(q, cache, batch, blocks), *wrong, "two copies to the same bytes")


def test_only_pipelines_use_mbarriers_and_load_by_tma():
    """Top-k's blocks send each other counts, which stay in the generic proxy."""
    sources = [path for path in compiler.ROOT.rglob("*.cu*") if not path.name.startswith("ptx")]
    users = {path.name for path in sources if re.search(r"ptx::(\w*mbarrier|tma_load)", path.read_text(), re.I)}
    assert users == {"pipeline.cuh", "scope.cuh"}
