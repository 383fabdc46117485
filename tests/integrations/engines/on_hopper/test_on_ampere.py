"""The released vLLM, told that this H100 has capability 8.0 or 8.9. Its Triton kernels and ours are built for that."""

import os
import subprocess
import sys

import pytest

from benchmarks.serving import models
from tests.integrations.engines import as_ampere
from tests.integrations.engines.on_hopper.test_vllm import SET_UPS, verify

_EXPERTS = {"first_k_dense_replace": 1, "n_routed_experts": 16, "moe_intermediate_size": 256}
WEIGHTS = {"bf16": {}, "quantised": _EXPERTS | {"quantization_config": models.QUANTIZATION}}
CASES = [
    *((80, name, "bf16") for name in ("v3.2", "v3.2-fp8", "glm-5-mtp", "v4", "m3")),
    *((80, name, "quantised") for name in ("v3.2", "v4")),
    *((89, name, "quantised") for name in ("glm-5-mtp", "v4")),
    (89, "m3", "bf16"),
]


@pytest.fixture(autouse=True)
def _as_an_older_gpu(sm, request, tmp_path_factory, monkeypatch):
    as_ampere.write_site(site := tmp_path_factory.mktemp("site"), sm, with_tilelang="v4" in request.node.name)
    monkeypatch.setenv("PYTHONPATH", f"{site}:{os.environ['PYTHONPATH']}")
    for compiler in ("TRITON", "TILELANG"):
        monkeypatch.setenv(f"{compiler}_CACHE_DIR", str(site / compiler))
    monkeypatch.setenv("KEYSIEVE_PORTABLE", f"sm_{sm}")


@pytest.mark.parametrize("sm", [80])
def test_without_the_plugin_it_refuses_v32(tmp_path):
    models.write_config(tmp_path, "deepseek-v3.2", 3)
    options = {"skip_tokenizer_init": True, "load_format": "dummy", "gpu_memory_utilization": 0.05}
    script = f"import vllm; vllm.LLM({str(tmp_path)!r}, **{options})"
    done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode != 0
    assert "No valid attention backend" in done.stdout


@pytest.mark.parametrize(("sm", "name", "weights"), CASES)
def test_verify_passes(tmp_path, name, weights):
    """With the engine's own MoE kernels, and its warm-up, which compiles kernels that these prompts do not reach."""
    model, layers, options, stages = SET_UPS[name]
    options = options | {"kernel_config": {}, "moe_backend": "auto"}
    status, found = verify(tmp_path, model, layers, options, **WEIGHTS[weights])
    assert (status, found["failures"], found["served"]) == (0, [], stages)
    assert {one["stage"] for one in found["measured"] if one["tokens"] == 33000 and one["rows"]} == set(stages)
    assert name == "m3" or {one["gain"] for one in found["measured"] if one["stage"] != "queries"} == {None}
