"""Megatron's layers on keysieve, in processes of their own. worker.py has the comparisons."""

import importlib.util
import sys
from concurrent.futures import as_completed

import pytest

from keysieve.integrations import megatron
from tests.integrations.megatron import worker
from tests.integrations.megatron.ranks import INSTALLED
from tests.processes import forked
from tests.sampling import EVERYTHING, sample
from tests.test_distributed import NEEDS_GPU

NEEDS_MEGATRON = pytest.mark.skipif(
    not INSTALLED.exists() and not importlib.util.find_spec("megatron"), reason="needs megatron-core"
)
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}


@NEEDS_MEGATRON
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_one_rank_agrees_with_the_unfused_path(tmp_path, device):
    print(forked(worker.one_rank, tmp_path / "store", device, **ENVIRONMENT).result())


@NEEDS_MEGATRON
def test_so_do_two_under_tensor_and_under_context_parallelism(tmp_path):
    kinds, names = [{"tensor_model_parallel_size": 2}, {"context_parallel_size": 2}], list(worker.CASES)
    arguments = "cpu", names if EVERYTHING else sample(names, 3), *kinds
    ranks = [forked(worker.compare, tmp_path / "store", rank, 2, *arguments, **ENVIRONMENT) for rank in range(2)]
    for rank in as_completed(ranks):
        print(rank.result())


def test_without_megatron_enable_says_what_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron", None)
    with pytest.raises(ImportError, match=r"needs megatron-core 0\.21"):
        megatron.enable()
