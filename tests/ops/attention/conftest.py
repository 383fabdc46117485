import pytest

from keysieve.kernels.sm90.attention_fwd.query_groups import launch, plan
from keysieve.runtime import device as devices
from tests.helpers import replan


@pytest.fixture
def two_blocks(monkeypatch):
    """Groups a few short lists, on two persistent CTAs."""
    replan(monkeypatch, plan, LEAST_ROWS=1, _LEAST_K=1)
    replan(monkeypatch, launch, rows_at_once=lambda *_: 2)


@pytest.fixture
def two_sms(tuned, monkeypatch):
    """So that persistent CTAs take several turns at a small problem."""
    gpu_of = devices.gpu_of
    monkeypatch.setattr(devices, "gpu_of", lambda device: gpu_of(device)._replace(multiprocessors=2))
