"""The plugins' machinery, on a small stand-in for an engine."""

import logging
import sys
import types

import pytest
import torch

import keysieve as ks
from keysieve.integrations.engines.hooks import Hook, install
from tests.processes import output_of, python


@pytest.fixture
def engine(monkeypatch, caplog):
    kernels, user = types.ModuleType("toy"), types.ModuleType("toy.user")
    kernels.select = user.select = lambda scores, k=1: "theirs"
    kernels.attend = lambda q: "theirs"
    monkeypatch.setitem(sys.modules, "toy", kernels)
    monkeypatch.setitem(sys.modules, "toy.user", user)
    caplog.set_level(logging.INFO)
    return kernels, user


def select(scores, k=1):
    ks.topk(torch.zeros(1, 8), k)
    return "ours"


HOOKS = [
    Hook("topk", "toy:select", select),
    Hook("attention", "toy:attend", lambda theirs, q: f"around {theirs(q)}", True),
]


def test_only_the_named_stages_are_replaced_and_logged_once(engine, caplog):
    kernels, user = engine
    for _ in range(2):
        install("toy", HOOKS, " topk, indexer")
    assert (kernels.select(0), user.select(0, k=2), kernels.attend(0)) == ("ours", "ours", "theirs")
    assert caplog.messages == ["keysieve replaced toy:select (topk)"]
    install("toy", HOOKS, "all")
    assert kernels.attend(0) == "around theirs"


def test_a_call_that_we_refuse_goes_to_the_engine_with_one_warning(engine, caplog):
    install("toy", HOOKS, "topk")
    assert [engine[0].select(0, k) for k in (5000, 1, 6000)] == ["theirs", "ours", "theirs"]
    assert caplog.messages[1:] == [
        "keysieve leaves some calls of toy:select to the engine: k is 5000; it takes 0 to 4096"
    ]


@pytest.mark.parametrize(("k", "error"), [(-1, ValueError), ("4", TypeError)])
def test_any_other_error_reaches_the_caller(engine, k, error):
    install("toy", HOOKS, "topk")
    with pytest.raises(error, match="k is"):
        engine[0].select(0, k)


@pytest.mark.parametrize("moved", [Hook("topk", "toy.gone:select", select), Hook("topk", "toy:attend", select)])
def test_nothing_is_replaced_if_a_hook_point_has_moved(engine, caplog, moved):
    install("toy", [*HOOKS, moved], "all")
    assert engine[0].select(0) == "theirs"
    (message,) = caplog.messages
    assert message.startswith(f"keysieve replaced nothing, as this toy has moved {moved.target}")


def test_an_unknown_stage_is_refused(engine):
    with pytest.raises(
        ValueError, match="KEYSIEVE_PLUGIN names top-k; it takes all, or some of topk,indexer,attention"
    ):
        install("toy", HOOKS, "top-k")


def test_without_the_variable_the_entry_points_import_nothing():
    script = "import sys, keysieve_plugins as p; p.sglang(), p.vllm(); print({'keysieve', 'torch'} & set(sys.modules))"
    assert output_of(python("-c", script, KEYSIEVE_PLUGIN="")) == "set()\n"
