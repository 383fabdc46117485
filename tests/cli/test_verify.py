"""`keysieve verify` up to the engine and after it, and the engines in `keysieve info`. These need no engine."""

import json
import math

import pytest

from keysieve.cli import engines, verify
from keysieve.integrations.engines.agreement import Agreement
from keysieve.integrations.engines.vllm.verify import Measured, Verdict
from tests.cli.test_cli import keysieve

AGREES = Measured(8192, "decode", "attention", Agreement(2, 0, 14, 0, 0.003, None, (10.0, 15.0)))
DIFFERS = Measured(8192, "prefill", "attention", Agreement(2, 1, 14, 0, math.inf, "a [red]row differs", (1.0, 1.0)))


@pytest.fixture
def engine(monkeypatch):
    """Stands in for vLLM: it notes what it is given, and answers with the verdict's fields."""
    given, fields = [], {"served": ["attention"], "faults": {}, "measured": [AGREES]}

    def answer(model, flags, text, lengths, progress):
        given.extend([model, flags, text, lengths])
        return Verdict("vllm 0.36.0", 2, not_served=fields["faults"], handed_back=[("attention", "why", 3)], **fields)

    monkeypatch.setattr(verify.importlib.util, "find_spec", lambda name: name)
    monkeypatch.setattr(verify, "verify", answer)
    return given, fields


def test_the_engines_flags_reach_it_as_they_were_typed(engine, tmp_path):
    (tmp_path / "own.txt").write_bytes("\ufeffZwölf\r\nKämpfer".encode())
    flags = ["-tp", "8", "--kv-cache-dtype=fp8", "--speculative-config", '{"method": "mtp"}', "-cc.mode=0", "-O3"]
    result = keysieve("verify", "org/model", *flags[:3], "--text", tmp_path / "own.txt", "--lengths=9, 5", *flags[3:])
    assert (result.exit_code, engine[0]) == (0, ["org/model", flags, "Zwölf\nKämpfer", [9, 5]])
    assert "8,192 decode attention 14 0 0.003 yes 1.50x" in " ".join(result.stdout.split())


def test_the_default_text_is_long(engine):
    keysieve("verify", "model")
    assert len(set(engine[0][2].split())) > 5000


@pytest.mark.parametrize(
    ("fields", "failure"),
    [
        ({"measured": [AGREES, DIFFERS]}, "attention disagrees in prefill at 8,192 tokens: a [red]row differs"),
        ({"faults": {"indexer": "it raised"}}, "indexer stepped back at start-up: it raised"),
        ({"measured": [], "served": []}, "keysieve serves nothing in this set-up"),
    ],
)
def test_a_failure_is_named_and_ends_with_status_1(engine, fields, failure):
    engine[1].update(fields)
    as_text, as_json = keysieve("verify", "model"), keysieve("verify", "model", "--json")
    assert (as_text.exit_code, as_json.exit_code, as_text.stderr) == (1, 1, f"error: {failure}\n")
    found = json.loads(as_json.stdout, parse_constant=pytest.fail)
    assert (found["passed"], found["failures"]) == (False, [failure])


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["model", "--lengths", "4K"], {}, "--lengths is '4K'"),
        (["model", "--lengths", "0"], {}, "--lengths is '0'"),
        (["model", "--text", "blank"], {}, "blank holds no text"),
        (["model", "--text", "wide"], {}, "wide is not UTF-8 text"),
        (["model", "--text", "missing"], {}, "No such file"),
        (["-tp", "2", "model"], {}, "the model must come before the engine's flags"),
        (["model"], {"KEYSIEVE_PLUGIN": "off"}, "KEYSIEVE_PLUGIN is 'off'"),
        (["model"], {"KEYSIEVE_SHADOW": "1%"}, "KEYSIEVE_SHADOW is '1%'"),
    ],
)
def test_bad_input_is_refused_before_an_engine_starts(engine, tmp_path, monkeypatch, arguments, variables, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank").write_text(" \n")
    (tmp_path / "wide").write_text("text", "utf-16")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = keysieve("verify", *arguments)
    assert (result.exit_code, message in result.stderr, engine[0]) == (2, True, [])


def test_without_vllm(monkeypatch):
    monkeypatch.setattr(verify.importlib.util, "find_spec", lambda _: None)
    assert keysieve("verify", "model").stderr == "error: verify takes vLLM, which is not installed beside keysieve\n"


def test_info_lists_the_hook_points_of_the_engines_that_are_installed(monkeypatch):
    monkeypatch.setattr(engines, "_version", {"vllm": "0.36.0"}.get)
    shown = " ".join(keysieve("info").stdout.split())
    assert "Engines vllm 0.36.0 sglang not installed Hook points in vllm" in shown
    assert ("queries vllm.models.deepseek_v32.common.kernels:fused_q" in shown, "sglang.srt" in shown) == (True, False)
