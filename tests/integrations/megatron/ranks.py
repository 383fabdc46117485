"""Starting Megatron in a worker process, on a GPU or without one."""

import contextlib
import sys
import typing
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import typing_extensions

from tests.processes import ROOT

INSTALLED = ROOT / ".venv" / "megatron"


def start(store, rank, ranks, device):
    """Megatron is written for Python 3.12, and allocates on the current GPU."""
    sys.path.append(str(INSTALLED))
    typing.override = typing_extensions.override
    if sys.version_info < (3, 12):
        warn = warnings.warn
        warnings.warn = lambda *given, skip_file_prefixes=(), **options: warn(*given, **options)
    torch.set_num_threads(1)
    torch._dynamo.config.disable = True
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    from megatron.core import tensor_parallel
    from megatron.core.models.common.embeddings import rope_utils, rotary_pos_embedding
    from megatron.core.ops.norm.torch_norm import WrappedTorchNorm

    # It refuses sequence parallelism, under which a trainer would have to sum its gradients.
    WrappedTorchNorm.__new__ = lambda _, config, hidden_size, eps: torch.nn.LayerNorm(hidden_size, eps)
    if device == "cpu":
        rotary_pos_embedding.torch = SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device("cpu")})
        rope_utils.torch = SimpleNamespace(**vars(torch) | {"tensor": lambda values, **_: torch.tensor(values)})
        torch.Tensor.cuda = lambda tensor, **_: tensor
        torch.cuda.current_device, torch.cuda.is_current_stream_capturing = lambda: "cpu", lambda: False
        tensor_parallel.random.get_cuda_rng_tracker().fork = lambda *_: contextlib.nullcontext()


@contextlib.contextmanager
def parallel(**sizes):
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(**sizes)
    if torch.cuda.current_device() != "cpu":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    yield
    parallel_state.destroy_model_parallel()


@contextlib.contextmanager
def calls_of(module, name):
    """The arguments of each."""
    with mock.patch.object(module, name, wraps=getattr(module, name)) as spy:
        yield spy.call_args_list
