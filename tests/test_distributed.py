"""Sharded selection and attention, in real processes over gloo."""

from concurrent.futures import as_completed

import pytest
import torch

from tests.distributed_worker import run_rank
from tests.processes import forked

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


@pytest.mark.parametrize(("ranks", "where"), [(2, "cpu"), (3, "cpu"), pytest.param(2, "cuda", marks=NEEDS_GPU)])
def test_ranks_together_give_the_single_process_result(tmp_path, ranks, where):
    store = tmp_path / "store"
    workers = [forked(run_rank, store, rank, ranks, where, GLOO_SOCKET_IFNAME="lo") for rank in range(ranks)]
    assert [worker.result() for worker in as_completed(workers)] == ["all checked"] * ranks
