"""vLLM in processes of its own, as users start it: a server and its metrics, `keysieve verify`, and the benchmark."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from benchmarks.serving import models, pair, server
from keysieve.integrations.engines import vllm as entry
from tests.integrations.engines.vllm.scenario import OPTIONS, assert_nothing_fell_back, config_of, forked
from tests.processes import ROOT


@pytest.fixture
def for_other_processes(tmp_path, monkeypatch):
    """A model's folder. Spawned processes must each pretend for themselves, and then run the code in THEN."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if not any('resource_tracker' in word for word in sys.orig_argv):\n"
        "    from tests.integrations.engines.vllm import faults, hopper\n"
        "    hopper.pretend()\n"
        "    from benchmarks.serving import models\n"
        "    models.register_loader()\n"
        "    exec(os.environ.get('THEN', ''))\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}:{os.environ.get('PYTHONPATH', '')}")
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    models.write_config(tmp_path, "deepseek-v3.2", **config_of("deepseek-v3.2") | {"index_n_heads": 2})
    return str(tmp_path)


def series(name, **labels):
    listed = ",".join(f'{key}="{value}"' for key, value in sorted(({"engine": 0, "rank": 0} | labels).items()))
    return f"keysieve_{name}{{{listed}}}"


@pytest.mark.parametrize("api_servers", [1, 2])
def test_a_scrape_of_vllm_serve_shows_our_counters_move(for_other_processes, monkeypatch, capfd, api_servers):
    monkeypatch.setenv("KEYSIEVE_SHADOW", "0.25")
    with server.serving(for_other_processes, "all", OPTIONS | {"api_server_count": api_servers}) as address:
        before, usage, after = server.scrape(address), server.complete(address, 140), server.scrape(address)
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (140, 16)
    layers, steps = 2, 2 + 15
    moved = {
        series("calls_total", stage="queries", outcome="served", reason=""): (0, layers * steps),
        series("shadow_calls_total", stage="attention", result="agreed"): (0, layers * (steps // 4)),
        series("shadow_calls_total", stage="attention", result="disagreed"): (0, 0),
        series("stage_served", stage="indexer", reason=""): (1, 1),
        series("late_compiles_total"): (0, 0),
        "keysieve_absent": (0, 0),
    }
    assert {name: (before[name], after[name]) for name in moved} == moved
    assert [count for name, count in after.items() if name.startswith("vllm:prompt_tokens_total")] == [140]
    assert "".join(capfd.readouterr()).count("keysieve serves these stages of this model: attention, indexer, q") == 1


def test_a_server_says_if_its_workers_lack_the_plugin(for_other_processes, monkeypatch, capfd):
    """As on a Ray node where it is not installed."""
    monkeypatch.setenv("THEN", "from keysieve.integrations.engines.vllm import worker; worker.enter = lambda *_: None")
    with server.serving(for_other_processes, "all", OPTIONS) as address:
        assert "keysieve is absent from some workers" in "".join(capfd.readouterr())
        assert server.complete(address, 9)["completion_tokens"] == 16
        assert server.scrape(address)["keysieve_absent"] == 1
    monkeypatch.setenv("KEYSIEVE_STRICT", "1")
    with pytest.raises(RuntimeError, match="before it was ready"), server.serving(for_other_processes, "all", OPTIONS):
        pass
    assert "KEYSIEVE_STRICT is set, and keysieve is absent" in "".join(capfd.readouterr())


def variables_for_ray():
    from vllm.ray.ray_env import get_env_vars_to_copy

    os.environ |= {"KEYSIEVE_PLUGIN": "all", "OWN_X": "1", "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY": "OWN_"}
    entry.start("all")
    return get_env_vars_to_copy()


def test_rays_actors_get_our_variables_beside_the_users():
    assert {"KEYSIEVE_PLUGIN", "OWN_X"} <= forked(variables_for_ray)


def verify(model, *flags):
    command = [
        sys.executable,
        "-m",
        "keysieve",
        "verify",
        model,
        "--skip-tokenizer-init",
        *server.flags(OPTIONS),
        *flags,
    ]
    return subprocess.run(command, capture_output=True, text=True)


def test_verify_passes_with_two_ranks(for_other_processes):
    done = verify(for_other_processes, "-tp", "2", "--port", "1", "--lengths=40,200", "--json")
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    assert (found["workers"], found["served"], found["passed"]) == (2, ["attention", "indexer", "queries"], True)
    long = {(one["phase"], one["stage"]): one for one in found["measured"] if one["tokens"] == 200}
    assert set(long) == {(phase, stage) for phase in ("prefill", "decode") for stage in found["served"]}
    ranks, layers, steps = 2, 2, 7
    assert long["decode", "indexer"]["rows"] == ranks * layers * steps
    assert min(one["gain"] for one in long.values()) > 0


@pytest.mark.parametrize("flag", ["--pipeline-parallel-size=2", "--data-parallel-size=2"])
def test_verify_passes_with_other_kinds_of_parallelism(for_other_processes, flag):
    done = verify(for_other_processes, flag, "--lengths=140", "--json")
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    assert (found["workers"], found["served"]) == (2, ["attention", "indexer", "queries"])


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("wrong_attention()", "error: attention stepped back at start-up: it disagrees with the engine"),
        ("wrong_selection(beyond=280)", "error: indexer disagrees in prefill at 300 tokens: a row selects 128 keys"),
    ],
)
def test_verify_fails_with_a_wrong_kernel(for_other_processes, monkeypatch, tmp_path, fault, error):
    """The second is wrong only past the start-up check's length."""
    monkeypatch.setenv("THEN", f"faults.{fault}")
    (tmp_path / "own.txt").write_text("Übung macht den Meister.\r\n" * 5, "utf-8-sig")
    done = verify(for_other_processes, "--lengths", "300", "--text", str(tmp_path / "own.txt"))
    assert (done.returncode, error in done.stderr) == (1, True), done.stderr[-3000:]
    assert "Worst error" in done.stdout


def test_the_benchmark_times_both_engines(for_other_processes, monkeypatch):
    monkeypatch.setattr(pair, "TURNS", [(64, 72)])
    monkeypatch.setattr(pair, "_TURN_REPEATS", 2)
    with contextlib.closing(pair.Pair("all", for_other_processes, OPTIONS)) as both:
        both.wait()
        (row,) = both.rows(["turns"])
        checks = both.checks(with_agreement=False)
    assert row["shape"] == "first token 64+72, ms"
    assert min(row["stock"], row["keysieve"]) > 0
    assert_nothing_fell_back(checks)
