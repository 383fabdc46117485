"""Makes SGLang take this CPU for an H100, so that its own scheduler, model runner, layers and back ends run.

Its Triton kernels run in Triton's interpreter. `compiled.py` stands in for those that need a GPU or nvcc.
"""

import importlib
import os
import sys
import types

import pytest
import torch

from tests.integrations.engines.sglang import absent

_ENVIRONMENT = {"TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
_MEMORY = 80 << 30


def _on_the_cpu(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class _CpuForCuda(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), dict(keywords or {})
        if name in ("cuda", "pin_memory", "record_stream"):
            return arguments[0]
        keywords.pop("pin_memory", None)
        if "device" in keywords:
            keywords["device"] = _on_the_cpu(keywords["device"])
        return function(*(map(_on_the_cpu, arguments) if name == "to" else arguments), **keywords)


def _device_of(tensor):
    """The indexer insists on a device with an index."""
    if sys._getframe(1).f_code.co_name == "_get_topk_ragged":
        return torch.device("cpu", 0)
    return torch._C.TensorBase.device.__get__(tensor)


class _Stream:
    """Or an event. Everything has happened at once."""

    cuda_stream, device = 0, "cuda"

    def __init__(self, *_, **__):
        pass

    __enter__ = __exit__ = record = wait = synchronize = wait_stream = wait_event = lambda *_, **__: None

    def query(self):
        return True

    def record_event(self, event=None):
        return self


def _pretend_cuda(patches):
    properties = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132, total_memory=_MEMORY, name="H100")
    properties.is_integrated = False
    answers = {
        "is_available": True,
        "is_initialized": False,
        "device_count": 8,
        "current_device": 0,
        "get_device_capability": (9, 0),
        "get_device_name": "NVIDIA H100",
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY, _MEMORY),
        "current_stream": _Stream(),
        "default_stream": _Stream(),
        "is_current_stream_capturing": False,
        **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), 0),
        **dict.fromkeys(("set_device", "synchronize", "empty_cache", "_lazy_init", "manual_seed_all")),
    }
    for name, answer in answers.items():
        patches.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name in ("Stream", "Event", "stream", "device", "StreamContext"):
        patches.setattr(torch.cuda, name, _Stream)
    asked_by_sglang = property(lambda _: sys._getframe(1).f_globals["__name__"].startswith("sglang"))
    patches.setattr(torch.Tensor, "is_cuda", asked_by_sglang, raising=False)
    patches.setattr(torch.Tensor, "device", property(_device_of), raising=False)
    register = torch.library.Library.impl

    def for_the_cpu(library, name, function, dispatch_key="", **options):
        return register(
            library,
            name,
            function,
            "CPU" if (library.ns, dispatch_key) == ("sglang", "CUDA") else dispatch_key,
            **options,
        )

    patches.setattr(torch.library.Library, "impl", for_the_cpu)
    join, group = torch.distributed.init_process_group, torch.distributed.new_group
    plain = {"backend": "gloo", "pg_options": None, "device_id": None}
    patches.setattr(torch.distributed, "init_process_group", lambda **options: join(**options | plain))
    patches.setattr(torch.distributed, "new_group", lambda ranks, **options: group(ranks, **options | plain))


def pretend():
    """Call it before anything imports SGLang. It cannot be undone."""
    os.environ |= _ENVIRONMENT
    importlib.import_module("torch._dynamo")  # while it still sees no GPU
    from tests.emulator import interpreter
    from tests.integrations.engines.sglang import compiled

    patches = pytest.MonkeyPatch()
    interpreter.repair(patches)
    absent.stand_in(compiled, *absent.WHEELS, "flashinfer")
    _pretend_cuda(patches)
    _CpuForCuda().__enter__()
    for module in ("utils.compile.loader", "utils.compile", "utils"):
        patches.setattr(f"sglang.kernels.jit.{module}.load_jit", lambda name, *_, **__: absent.Absent(name, compiled))
    compiled.install(patches)
