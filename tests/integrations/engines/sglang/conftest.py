import importlib.util
import os
import sys
from unittest import mock

import pytest
import torch

from keysieve.integrations.engines import plugin
from keysieve.integrations.engines.trial import Trial


@pytest.fixture(scope="package")
def replaced():
    """The plugin, after the engine's loader and a model runner's start. Its changes last, so this runs on request."""
    if not os.environ.get("KEYSIEVE_TEST_ENGINES"):
        pytest.skip("`make test-engines` installs the engines and runs this")
    if not importlib.util.find_spec("flash_mla"):  # a wheel of GPU code, which SGLang's wrappers import
        sys.modules["flash_mla"] = sys.modules["flash_mla.flash_mla_interface"] = mock.MagicMock(FlashMLASchedMeta=int)
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.plugins import load_plugins

    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("KEYSIEVE_PLUGIN", "all")
        patches.setattr(ModelRunner, "init_torch_distributed", lambda _: None)
        patches.setattr("keysieve.integrations.engines.sglang.Follower", lambda _: None)  # there is no scheduler
        load_plugins()
        assert plugin.active is None
        ModelRunner.init_torch_distributed(None)
        plugin.active.starting = not torch.cuda.is_available()  # which would compile every variant of every test
        yield plugin.active


@pytest.fixture(autouse=True)
def on_gpu(replaced):
    """Where there is a GPU, the tensors go there, and our kernels run."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield torch.cuda.is_available()


@pytest.fixture
def agrees(replaced):
    """Whether a stage's calls, run both ways, compare some rows and find no fault."""

    def run(stage, call):
        with mock.patch.object(replaced, "trial", trial := Trial([stage])):
            call()
        assert trial.found[stage].fault is None
        return trial.found[stage].rows > 0

    return run
