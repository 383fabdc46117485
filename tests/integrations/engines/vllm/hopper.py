"""Makes vLLM take this CPU for an H100, so that its own scheduler, model runner, layers and back ends run.

Its Triton kernels run in Triton's interpreter. `compiled.py` stands in for those that it ships as machine code.
"""

import os
import sys
import types

import pytest
import torch

_LIBRARIES = ("_C_stable_libtorch", "_flashmla_C", "_flashmla_extension_C", "vllm_flash_attn._vllm_fa3_C")
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # with which it keeps Triton, although no driver is active
    "TRITON_INTERPRET": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def _platform():
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class Hopper(CudaPlatformBase):
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"

    answers = {
        "get_device_capability": DeviceCapability(9, 0),
        "get_device_name": "NVIDIA H100",
        "get_device_total_memory": 80 << 30,
        "get_current_memory_usage": 0,
        "get_device_communicator_cls": "vllm.distributed.device_communicators.base_device_communicator"
        ".DeviceCommunicatorBase",
        "num_compute_units": 132,
        "set_device": None,
        "device_count": 8,
        **dict.fromkeys(("is_pin_memory_available", "is_arch_support_pdl", "is_current_stream_capturing"), False),
        **dict.fromkeys(("use_custom_allreduce", "use_custom_op_collectives"), False),
    }
    for name, answer in answers.items():
        setattr(Hopper, name, classmethod(lambda *_, answer=answer, **__: answer))
    return Hopper()


def _init_device(worker):
    from vllm.v1.worker import gpu_worker

    worker.device = torch.device("cpu")
    place = worker.rank, worker.distributed_init_method, worker.local_rank
    gpu_worker.init_worker_distributed_environment(worker.vllm_config, *place, "gloo")
    worker.init_snapshot = types.SimpleNamespace(free_memory=80 << 30, total_memory=80 << 30)
    worker._init_workspace_and_model_runner()


def become_ampere():
    """In a forked process, after `pretend`. The libraries that have no code for such a GPU then raise."""
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    from tests.integrations.engines.as_ampere import forbid_hoppers_libraries

    type(current_platform).get_device_capability = classmethod(lambda *_, **__: DeviceCapability(8, 0))
    forbid_hoppers_libraries()


def pretend():
    """Call it before anything imports vLLM's layers. It cannot be undone."""
    os.environ |= _ENVIRONMENT
    sys.modules |= {f"vllm.{name}": types.ModuleType(name) for name in _LIBRARIES}
    sys.modules["cutlass"] = None  # its kernels take no CPU tensors, and without it the engine takes others
    import vllm.platforms

    from tests.integrations.engines.vllm import compiled

    compiled.install_operators()
    vllm.platforms._current_platform = _platform()
    import vllm.v1.worker.cpu.shm  # the engine's own stand-ins for streams and events
    from vllm.v1.worker.gpu_worker import Worker

    from tests.emulator import interpreter

    patches = pytest.MonkeyPatch()
    interpreter.repair(patches)
    patches.setattr(Worker, "init_device", _init_device)
    patches.setattr(Worker, "shutdown", lambda _: None)
    patches.setattr("vllm.v1.attention.ops.shardq.direct_cp_enabled", lambda *_: False)  # no symmetric memory
    patches.setattr("vllm.utils.system_utils._maybe_force_spawn", lambda: None)  # workers must inherit all this
    patches.setattr("vllm.model_executor.determinism.batch_invariant.enable_batch_invariant_mode", lambda: None)
    no_experts = types.SimpleNamespace(support_fault_tolerance=False)
    patches.setattr("vllm.v1.worker.gpu.model_runner.get_ep_all2all_manager", lambda: no_experts)
    patches.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    zeros = torch.zeros
    patches.setattr(torch, "zeros", lambda *sizes, pin_memory=False, **options: zeros(*sizes, **options))
    patches.setattr(torch.accelerator, "current_device_index", lambda: 0)
    compiled.install_libraries(patches)
