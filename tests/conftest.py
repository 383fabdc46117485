"""Fixtures that run one test body on every backend.

    reference   CPU tensors, as users run them
    emulated    the real kernels on CPU tensors (tests/emulator), where there is no GPU
    cuda        the real kernels on a GPU

The last two also run with the portable path forced.
Each fixture makes its device torch's default.
"""

import gc
import os
import shutil
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings

from tests.sampling import CHANGED, EVERYTHING, beyond_sample

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it at import
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
else:  # for the workers: numpy's idle BLAS threads spin, on the cores that the others need
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000)  # each full collection walks all of torch and transformers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-portable")]
EMULATED = [pytest.param(name, marks=pytest.mark.emulated(name)) for name in ("emulated", "emulated-portable")]
KERNELS, TUNED = [*EMULATED, *GPU], [EMULATED[0], GPU[0]]
DEADLINE = float(os.environ.get("KEYSIEVE_TEST_DEADLINE") or "inf")  # in seconds since the epoch
BEYOND_SAMPLE = pytest.StashKey()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Long tests go first, so that no worker is left alone with one. A changed kernel's further cases go last."""
    for item in items:
        if (mark := item.get_closest_marker("oldest_on")) and not any(family in item.name for family in mark.args):
            item.add_marker(pytest.mark.newest_only)
    yield  # pytest deselects
    for item in () if EVERYTHING else beyond_sample(items):
        item.stash[BEYOND_SAMPLE] = True
        if not item.nodeid.startswith(CHANGED):
            item.add_marker(pytest.mark.skip("not in this commit's sample; KEYSIEVE_TEST_EVERYTHING=1 runs every case"))
    long = {
        "test_retrofit.py",
        "test_compile.py",
        "test_torch.py",
        "test_distributed.py",
        "test_megatron.py",
        "test_docs.py",
    }
    items.sort(key=lambda item: (BEYOND_SAMPLE in item.stash, item.path.name not in long))
    if CHANGED:  # xdist gives each worker one stretch of the list, and each must begin with its part of the sample
        workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
        items[:] = [item for first in range(workers) for item in items[first::workers]]


def pytest_runtest_setup(item):
    if BEYOND_SAMPLE in item.stash and time.time() > DEADLINE:
        pytest.skip("it belongs to a changed kernel, but KEYSIEVE_TEST_DEADLINE has passed")


@pytest.fixture(autouse=True)
def _fresh_operations():
    """A prepared launch holds on to the driver and the plans that a test may have replaced."""
    from keysieve import leave_sms_free
    from keysieve.caches import dropped
    from keysieve.runtime.operation import forget

    forget()
    leave_sms_free(0)
    dropped.process.has_dropped = False


@pytest.fixture(autouse=True)
def _for_racecheck(monkeypatch):
    """See WARP_ARRIVALS in kernels/include/pipeline.cuh."""
    if os.environ.get("KEYSIEVE_TEST_RACES"):
        from keysieve.runtime import compiler

        options = compiler._options
        monkeypatch.setattr(compiler, "_options", lambda arch: [*options(arch), "-DKS_EVERY_LANE_ARRIVES"])


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def emulate(request, monkeypatch, portable):
    from keysieve.runtime import device as devices
    from keysieve.runtime import driver
    from tests.emulator import driver as emulated
    from tests.emulator import fibres, interpreter

    if HAS_GPU:
        pytest.skip("the kernels run on the GPU instead")
    if not shutil.which(fibres.COMPILER):
        pytest.skip(f"emulating CUDA needs {fibres.COMPILER}")
    pretended = devices.Gpu((9, 0), 132, portable)
    monkeypatch.setattr(devices, "gpu_of", lambda _: pretended)
    monkeypatch.setattr(driver, "load", emulated.Driver(request.node.nodeid).load)
    monkeypatch.setattr(driver, "tensor_map", emulated.tensor_map)
    interpreter.repair(monkeypatch)


def backend(request, monkeypatch):
    kind, _, portable = request.param.partition("-")
    monkeypatch.setenv("KEYSIEVE_PORTABLE", "1" if portable else "0")
    if kind == "cuda" and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if kind == "cuda" and request.fixturename in ("tuned", "hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if kind == "emulated":
        emulate(request, monkeypatch, bool(portable))
    torch.manual_seed(0)
    if kind == "cuda":
        with torch.device("cuda"):
            yield request.param
    else:
        yield request.param


@pytest.fixture(params=["reference", *KERNELS])
def device(request, monkeypatch):
    yield from backend(request, monkeypatch)


@pytest.fixture(params=KERNELS)
def kernels(request, monkeypatch):
    """For what only the kernels have, and for comparisons that would set the reference against itself."""
    yield from backend(request, monkeypatch)


@pytest.fixture(params=TUNED)
def tuned(request, monkeypatch):
    """For Hopper's own kernels."""
    yield from backend(request, monkeypatch)


@pytest.fixture(params=GPU[:1])
def hopper(request, monkeypatch):
    """For Hopper's own kernels, on inputs too large to emulate."""
    yield from backend(request, monkeypatch)


@pytest.fixture(params=GPU)
def gpu(request, monkeypatch):
    yield from backend(request, monkeypatch)


@pytest.fixture(params=["reference", *GPU])
def real_device(request, monkeypatch):
    """For inputs too large to emulate."""
    yield from backend(request, monkeypatch)
