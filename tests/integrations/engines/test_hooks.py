"""The plugins' machinery, on a small stand-in for an engine."""

import contextlib
import dataclasses
import logging
import sys
import types

import pytest
import torch

import keysieve as ks
from keysieve.errors import CompileError
from keysieve.integrations.engines import plugin as plugins
from keysieve.integrations.engines.hooks import Hook, after, install, names
from keysieve.integrations.engines.plugin import EnginesTurn, NotServed, Plugin, rehearse
from keysieve.runtime import driver
from keysieve.runtime.observe import observing
from tests.processes import output_of, python


@pytest.fixture
def engine(monkeypatch, caplog):
    kernels, user = types.ModuleType("toy"), types.ModuleType("toy.user")
    kernels.select = user.select = lambda scores, k=1: "theirs"
    kernels.attend = lambda q: f"theirs, after {kernels.select(0)}"
    monkeypatch.setattr(plugins, "active", None)
    monkeypatch.setitem(sys.modules, "toy", kernels)
    monkeypatch.setitem(sys.modules, "toy.user", user)
    caplog.set_level(logging.INFO)
    return kernels, user


def select(scores, k=1):
    ks.topk(torch.zeros(1, 8), k)
    return "ours"


def attend(q):
    if isinstance(q, Exception):
        raise q
    return "ours"


HOOKS = [Hook("topk", "toy:select", select), Hook("attention", "toy:attend", attend)]


def installed(setting, hooks=HOOKS):
    plugin = Plugin("toy", setting)
    install(plugin, hooks)
    return plugin


def test_only_the_named_stages_are_replaced_and_only_once(engine):
    kernels, user = engine
    plugin = installed(" topk, indexer")
    installed("all")
    assert (kernels.select(0), user.select(0, k=2), kernels.attend(0)) == ("ours", "ours", "theirs, after ours")
    assert plugin.calls == {("topk", "served", ""): 3}


def test_a_call_that_we_refuse_goes_to_the_engine_with_one_warning(engine, caplog):
    installed("topk")
    assert [engine[0].select(0, k) for k in (5000, 1, 6000)] == ["theirs", "ours", "theirs"]
    assert caplog.messages == ["keysieve leaves some calls of toy:select to the engine: k is 5000; it takes 0 to 4096"]


def test_a_call_that_is_the_engines_by_design_is_wholly_so_and_quietly(engine, caplog):
    installed("all")
    assert engine[0].attend(EnginesTurn("it is faster")) == "theirs, after theirs"
    assert caplog.messages == []
    assert engine[0].attend(ks.Unsupported("no")) == "theirs, after ours"


@pytest.mark.parametrize(("k", "error"), [(-1, ValueError), ("4", TypeError)])
def test_in_service_any_other_error_reaches_the_caller(engine, k, error):
    installed("topk").starting = False
    with pytest.raises(error, match="k is"):
        engine[0].select(0, k)


def test_during_start_up_any_error_gives_up_its_stage(engine):
    plugin = installed("all")
    assert engine[0].attend(AttributeError("no topk_start")) == "theirs, after ours"
    assert (plugin.given_up, plugin.faulty) == ({"attention": "it raised AttributeError: no topk_start"}, {"attention"})


def test_calls_are_counted_by_reason_and_the_reasons_are_bounded(engine):
    plugin = installed("attention")
    for reason in [0, *range(100), 0]:
        engine[0].attend(EnginesTurn(f"{reason} rows"))
    assert (len(plugin.calls), plugin.calls.total(), plugin.calls["attention", "left", "0 rows"]) == (65, 102, 3)


@pytest.mark.parametrize(
    ("setting", "hooks", "message"),
    [
        ("all", HOOKS, "attention: no"),
        ("topk,queries", HOOKS, "queries: this model has no such stage"),
        ("all", [], "this model"),
        ("all", HOOKS[:1], None),
    ],
)
def test_strictly_a_stage_that_is_asked_for_and_not_served_stops_the_start_up(
    engine, monkeypatch, setting, hooks, message
):
    monkeypatch.setenv("KEYSIEVE_STRICT", "1")
    plugin = installed(setting, hooks)
    engine[0].attend(ks.Unsupported("no"))
    stopped = pytest.raises(NotServed, match=f"^KEYSIEVE_STRICT is set, and keysieve does not serve {message}$")
    with stopped if message else contextlib.nullcontext():
        plugin.finish_start_up()
    assert plugin.starting == bool(message)


@pytest.mark.parametrize("error", [EnginesTurn("why"), ks.Unsupported("why"), CompileError("why")])
def test_a_required_stage_hands_no_call_back(engine, error):
    plugin = installed("all")
    plugin.required, plugin.starting = {"attention": "the mode"}, False
    with pytest.raises(NotServed, match="the mode needs keysieve's attention stage, which cannot serve a call: why"):
        engine[0].attend(error)


def test_a_failed_compile_gives_up_its_stage_alone(tuned, engine, caplog, monkeypatch):
    def broken(*_):
        raise OSError("no NVRTC\nand a long log")

    monkeypatch.setattr(driver, "load", broken)
    with pytest.raises(CompileError, match="no NVRTC"):
        select(0)
    plugin = installed("all")
    plugin.starting = False
    assert (engine[0].select(0), engine[0].select(0), engine[0].attend(0)) == ("theirs", "theirs", "ours")
    plugin.finish_start_up()
    cause = "the kernel to select could not be compiled and loaded: no NVRTC"
    assert caplog.messages == [
        f"keysieve leaves the topk stage to the engine: {cause}\nand a long log",
        f"keysieve serves these stages of this model: attention. Not topk: {cause}.",
    ]


def test_rehearsals_are_planned_only_during_start_up_and_write_nothing(engine, monkeypatch):
    out, seen = torch.full((1, 2), 7, dtype=torch.int32), []

    def rehearsing(scores, k=1):
        rehearse(lambda: ks.topk(torch.zeros(1, 8), 2, out=ks.Selection(out)))

    monkeypatch.setattr(
        plugins, "warm_up", lambda **_: observing(lambda planned, _: seen.append(planned.resolved) or True)
    )
    plugin = installed("topk", [Hook("topk", "toy:select", rehearsing)])
    engine[0].select(0)
    plugin.finish_start_up()
    engine[0].select(0)
    assert ([resolved.call.k for resolved in seen], out.tolist()) == ([2], [[7, 7]])


@pytest.mark.parametrize(("hooks", "notes"), [([], ""), (HOOKS[1:], " Not attention: start-up did not reach it.")])
def test_the_log_says_when_no_stage_took_effect(engine, caplog, hooks, notes):
    installed("all", hooks).finish_start_up()
    assert [(one.levelname, one.getMessage()) for one in caplog.records] == [
        ("WARNING", f"keysieve serves no stage of this model.{notes}")
    ]


@pytest.mark.parametrize("moved", [Hook("topk", "toy.gone:select", select), Hook("topk", "toy:attend", select)])
def test_nothing_of_a_stage_is_replaced_if_one_of_its_hook_points_has_moved(engine, caplog, moved):
    installed("all", [*HOOKS, moved])
    assert (engine[0].select(0), engine[0].attend(0)) == ("theirs", "ours")
    (message,) = caplog.messages
    assert message.startswith(f"keysieve leaves the topk stage to the engine: this toy has moved {moved.target}")


@dataclasses.dataclass
class Metadata:
    start: int

    def __post_init__(self):
        self.table = None


@pytest.mark.parametrize("needed", ["toy:should_skip", "toy:Metadata.topk_start", "toy:Gone.start", "toy.gone:select"])
def test_a_stage_steps_back_if_the_engine_lacks_a_name_that_it_uses(engine, caplog, monkeypatch, needed):
    monkeypatch.setattr(Metadata, "__post_init__", lambda _: None)  # as another plugin might
    engine[0].Metadata = type("Derived", (Metadata,), {})
    there = [*names("toy:", "select"), *names("toy:Metadata", "start table")]
    installed(
        "all",
        [Hook("topk", "toy:select", select, needs=[needed]), Hook("attention", "toy:attend", attend, needs=there)],
    )
    assert (engine[0].select(0), engine[0].attend(0)) == ("theirs", "ours")
    (message,) = caplog.messages
    assert message.startswith("keysieve leaves the topk stage to the engine")


def test_nothing_is_replaced_on_another_gpu(engine, caplog, monkeypatch):
    for name, answer in (("is_initialized", True), ("get_device_capability", (8, 0)), ("get_device_name", "an A100")):
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    installed("topk")
    assert engine[0].select(0) == "theirs"
    assert caplog.messages == [
        "keysieve leaves the topk stage to the engine: the GPU is an A100, "
        "on which the plugin does not serve this model"
    ]


def test_an_extension_point_gets_a_subclass_and_the_class_stays(engine):
    engine[0].Layer, registered = type("Layer", (), {"forward": lambda self: "theirs"}), []
    hook = Hook("attention", "toy:Layer.forward", lambda self: "ours", register=lambda _, ours: registered.append(ours))
    installed("all", [hook])
    assert [kind().forward() for kind in (engine[0].Layer, *registered)] == ["theirs", "ours"]


def test_start_up_is_followed_once_however_often_the_plugin_loads(engine, caplog):
    engine[0].Worker, seen = type("Worker", (), {"start": lambda self, n: n + 1}), []
    for target in ("toy:Worker.start", "toy:Worker.start", "toy:Worker.gone"):
        after(Plugin("toy", "all"), target, seen.append)
    worker = engine[0].Worker()
    assert (worker.start(1), seen) == (2, [worker])
    assert [message.partition(",")[0] for message in caplog.messages] == ["keysieve cannot follow start-up"]


def test_strictly_a_start_up_that_cannot_be_followed_is_stopped(engine, monkeypatch):
    monkeypatch.setenv("KEYSIEVE_STRICT", "1")
    after(Plugin("toy", "all"), "toy:gone", print, "the free SMs")
    with pytest.raises(NotServed, match="KEYSIEVE_STRICT is set, and this toy has moved toy:gone"):
        after(Plugin("toy", "all"), "toy:gone", print)


def test_an_unknown_stage_is_refused():
    with pytest.raises(
        ValueError, match="KEYSIEVE_PLUGIN names top-k; it takes off, all, or some of topk,indexer,attention"
    ):
        Plugin("toy", "top-k")


@pytest.mark.parametrize(
    ("name", "value"), [("STRICT", "2"), *(("SHADOW", one) for one in ("1%", "0,01", "-0.1", "1.5", "nan"))]
)
def test_a_setting_that_we_cannot_read_is_refused(monkeypatch, name, value):
    monkeypatch.setenv(f"KEYSIEVE_{name}", value)
    with pytest.raises(ValueError, match=f"KEYSIEVE_{name} is '{value}'; it takes"):
        Plugin("toy", "all")


@pytest.mark.parametrize("setting", ["", "0", "OFF", " None"])
def test_turned_off_the_entry_points_import_nothing(setting):
    script = "import sys, keysieve_plugins as p; p.sglang(), p.vllm(); print({'keysieve', 'torch'} & set(sys.modules))"
    assert output_of(python("-c", script, KEYSIEVE_PLUGIN=setting)) == "set()\n"
