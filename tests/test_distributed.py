"""Sharded selection and attention, in real processes over gloo."""

import pytest
import torch

from tests.processes import output_of, python

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


@pytest.mark.parametrize(("ranks", "where"), [(2, "cpu"), (3, "cpu"), pytest.param(2, "cuda", marks=NEEDS_GPU)])
def test_ranks_together_give_the_single_process_result(tmp_path, ranks, where):
    arguments = [
        ("-m", "tests.distributed_worker", tmp_path / "store", str(rank), str(ranks), where) for rank in range(ranks)
    ]
    workers = [python(*each, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1") for each in arguments]
    for worker in workers:
        assert "all checked" in output_of(worker)
