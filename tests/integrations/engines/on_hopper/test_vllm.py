"""Random models with the released attention shapes in the released vLLM, with all of its own kernels.

Each engine takes about 5 GiB, so that several tests can share a GPU.
"""

import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks.serving import models, server
from benchmarks.serving.engine import Engine
from tests.integrations.engines.vllm.invariance import digests_alone_and_among

OPTIONS = {
    "load_format": models.LOAD_FORMAT,
    "max_model_len": 40960,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 4096,
    "kv_cache_memory_bytes": 1 << 30,
    "gpu_memory_utilization": 0.02,  # which is then only what must be free at start-up
}
_SERVER = {
    "worker_extension_cls": "tests.integrations.engines.on_hopper.extension.Nothing",
    "compilation_config": {"cudagraph_capture_sizes": [1, 3, 32]},
    "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},  # for sizes that never come here
}
_FP8 = {"kv_cache_dtype": "fp8"}
_DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
_HISPARSE = {"attention_config": {"hisparse_config": {"auto_total_host_mem_gib": 2}}, "enable_prefix_caching": False}
_QUICK_TO_COMPILE = {"moe_backend": "triton", "gdn_prefill_backend": "triton"}  # neither is a stage of ours
_V32 = ["attention", "indexer", "queries"]
# The model, its layers, the engine's options, and the stages that we serve.
SET_UPS = {
    "v3.2": ("deepseek-v3.2", 3, {}, _V32),
    "v3.2-fp8": ("deepseek-v3.2", 3, _FP8, _V32),
    "v3.2-wide-fp8": ("deepseek-v3.2-wide", 2, _FP8, _V32),
    "v3.2-hisparse": ("deepseek-v3.2", 3, _HISPARSE | {"max_num_seqs": 8}, _V32),
    "glm-5-mtp": ("glm-5", 3, _DRAFTS, _V32),
    "v4": ("deepseek-v4", 3, _FP8 | _QUICK_TO_COMPILE, ["attention", "indexer"]),
    "v4.1": ("deepseek-v4.1", 5, _FP8 | _QUICK_TO_COMPILE | {"language_model_only": True}, ["attention", "indexer"]),
    "glm-5.3-flash": ("glm-5.3-flash", 4, {}, ["attention", "topk"]),
    "qwen3.8": ("qwen3.8", 4, _QUICK_TO_COMPILE, ["indexer"]),
    "m3": ("minimax-m3", 3, {}, ["attention", "indexer"]),
}


def verify(folder, model, layers, options, **changes):
    drafter = {"num_nextn_predict_layers": 1} if "speculative_config" in options else {}
    models.write_config(folder, model, layers, **drafter, **changes)
    flags = ["--skip-tokenizer-init", "--json", "--lengths=1024,9000,33000", *server.flags(OPTIONS | _SERVER | options)]
    done = subprocess.run([sys.executable, "-m", "keysieve", "verify", folder, *flags], stdout=subprocess.PIPE)
    assert done.returncode in (0, 1)
    (folder / "verdict.json").write_bytes(done.stdout)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("name", SET_UPS)
def test_verify_passes(tmp_path, name):
    *set_up, stages = SET_UPS[name]
    status, found = verify(tmp_path, *set_up)
    assert (status, found["failures"], found["served"]) == (0, [], stages)
    assert {one["stage"] for one in found["measured"] if one["tokens"] == 33000 and one["rows"]} == set(stages)


def test_faults_are_caught_at_start_up(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTS", "scale_in_base_two missing_attribute wrong_queries")
    status, found = verify(tmp_path, "deepseek-v3.2", 3, {})
    assert (status, found["served"]) == (1, ["topk"])
    assert {stage: why.partition(":")[0] for stage, why in found["faults"].items()} == {
        "attention": "it disagrees with the engine",
        "indexer": "it raised AttributeError",
        "queries": "it disagrees with the engine",
    }


def test_a_scrape_shows_our_counters_move(tmp_path, monkeypatch):
    monkeypatch.setenv("KEYSIEVE_SHADOW", "0.5")
    monkeypatch.setenv("KEYSIEVE_STRICT", "1")
    models.write_config(tmp_path, "deepseek-v3.2", 3)
    with server.serving(str(tmp_path), "all", OPTIONS | _SERVER) as address:
        before = server.scrape(address)
        for length in (9000, 30, 27000):
            server.complete(address, length)
        after = server.scrape(address)

    def moved(*words):
        return sum(after[name] - before.get(name, 0) for name in after if all(word in name for word in words))

    for stage in _V32:
        assert moved("keysieve_calls_total", f'"{stage}"', '"served"') > 0
        assert moved("keysieve_shadow_calls_total", f'"{stage}"', '"agreed"') > 0
    assert [moved("keysieve", word) for word in ('"disagreed"', '"failed"', '"refused"', "late_compiles")] == [0] * 4


def _digests(folder):
    engine = Engine(folder, **OPTIONS, moe_backend="triton", enforce_eager=True, enable_prefix_caching=False)
    return digests_alone_and_among(engine, 9000, [2500, *(30 + n * (n % 3) for n in range(30))])


@pytest.mark.parametrize("model", ["deepseek-v3.2", "glm-5"])
def test_a_request_has_the_same_bits_alone_and_among_31_others(tmp_path, monkeypatch, model):
    for name, value in {"KEYSIEVE_PLUGIN": "all", "VLLM_BATCH_INVARIANT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    models.write_config(tmp_path, model, 3, first_k_dense_replace=1, n_routed_experts=16, moe_intermediate_size=128)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        alone, among = pool.submit(_digests, str(tmp_path)).result()
    assert len(alone) == 2 * 3
    assert [what for what in alone if alone[what] != among[what]] == []
