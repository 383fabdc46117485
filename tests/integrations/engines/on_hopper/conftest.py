import os

import pytest
import torch

from tests.processes import ROOT


@pytest.fixture(autouse=True)
def _real_engines_on_a_real_hopper(monkeypatch):
    if not os.environ.get("KEYSIEVE_TEST_ENGINES"):
        pytest.skip("`make test-engines` installs the engines and runs this")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{os.environ.get('PYTHONPATH', '')}")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
