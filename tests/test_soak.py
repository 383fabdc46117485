"""The soak reaches every kernel, and notices one wrong bit."""

import itertools
import os
import re

import pytest
import torch
from typer.testing import CliRunner

from keysieve.cli import soak as command
from keysieve.cli.main import app
from keysieve.runtime import compiler
from keysieve.runtime import device as devices
from keysieve.runtime.observe import without_launching
from keysieve.runtime.triton_kernels import TritonKernel
from keysieve.testing.soak import cases, inputs
from keysieve.testing.soak.run import launches_of, trials_of
from keysieve.testing.soak.trials import Trial
from tests.conftest import HAS_GPU


def every_kernel():
    for path in compiler.ROOT.rglob("*.py"):
        yield from re.findall(r"@triton\.jit\ndef (\w+_kernel)\(", path.read_text("utf-8"))
    yield from (path.relative_to(compiler.ROOT).as_posix() for path in compiler.ROOT.rglob("*.cu"))


def test_its_cases_reach_every_kernel(monkeypatch):
    monkeypatch.setattr(devices, "gpu_of", lambda _: devices.Gpu((9, 0), 132, bool(os.getenv("KEYSIEVE_PORTABLE"))))
    monkeypatch.delenv("KEYSIEVE_PORTABLE", raising=False)
    for module in (cases, inputs):  # no value is read
        monkeypatch.setattr(module, "normal", lambda *shape, dtype=torch.bfloat16: torch.empty(shape, dtype=dtype))
    with without_launching():
        trials = list(trials_of(cases.CASES, draws=1))
    kernels = [launch.kernel for launch in launches_of(trials)]
    reached = {one.function.fn.__name__ for one in kernels if isinstance(one, TritonKernel)}
    texts = [one.program.text for one in kernels if not isinstance(one, TritonKernel)]
    reached |= {name for text in texts for name in re.findall(r'#include "(\S+\.cu)"', text)}
    assert reached == set(every_kernel())
    assert len({trial.name for trial in trials}) == len(trials)


def test_it_says_what_differed():
    results = itertools.chain([[0.0, 1.0]] * 3, [[-0.0, 1.0]], itertools.repeat([0.0, 1.0]))
    trial = Trial("toy", [lambda: {"out": torch.tensor([[5.0, 6.0], next(results)]), "lse": None}] * 2)
    trial.run_quietly()
    assert trial.fault() is None
    for _ in range(3):
        trial.compare("eagerly")
    trial.runs["eagerly"] = 3
    assert trial.fault() == "toy differed in 1 of 3 runs eagerly: 1 entries of out, in rows 1"


@pytest.mark.skipif(HAS_GPU, reason="there is one")
def test_without_a_gpu_it_is_refused():
    result = CliRunner().invoke(app, ["soak"])
    assert (result.exit_code, result.stderr) == (2, "error: the soak takes a CUDA GPU, and torch finds none\n")


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("flaky", [False, True])
def test_the_command(monkeypatch, flaky):
    def noise(_):
        return lambda: {"noise": torch.rand(3, 8, device="cuda")}

    monkeypatch.setattr(command, "CASES", [cases.Case(cases.merge_states), *[cases.Case(noise)] * flaky])
    result = CliRunner().invoke(app, ["soak", "--seconds", "1", "--streams", "2"], catch_exceptions=False)
    assert result.exit_code == flaky
    assert result.stdout.startswith("noise differed in" if flaky else "None of 1 cases differed")
