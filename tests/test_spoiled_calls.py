"""Every argument of every public function, spoiled in turn. The answer is our own error, which names the argument."""

import inspect
import re
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch

import keysieve as ks
from keysieve import distributed
from keysieve.compat import deep_gemm, flash_mla, flashinfer, sglang, vllm
from keysieve.runtime import device as devices
from keysieve.runtime import driver
from tests.calls import ARGUMENTS

pytestmark = pytest.mark.usefixtures("one_rank")
SOURCE = Path(ks.__file__).parent
MODULES = (ks, distributed, deep_gemm, flash_mla, flashinfer, sglang, vllm)
RECORDS = (ks.AttentionState, ks.Explanation, ks.Selection, ks.Unsupported, flashinfer.TopKTieBreak)

# A peer's plans, workspaces and host maxima, and options that ask for what we always do. They are never read.
IGNORED = {"schedule_meta", "schedule_metadata", "tile_scheduler_metadata", "metadata", "workspace", "max_seq_len"}
IGNORED |= {"deterministic", "dsa_graph_safe", "static_threshold", "max_seqlen"}
IGNORED |= {"v_cache", "cu_seqblocks_q", "max_seqblock_q", "all_seqblock_q"}
IGNORED_BY = {
    flash_mla.flash_mla_with_kvcache: {"block_table", "cache_seqlens", "num_splits"},
    sglang.flash_prefill_with_topk_index: {"seq_lens", "max_seqlen_k", "v_scale"},
    sglang.flash_decode_with_topk_idx: {"v_scale"},
    deep_gemm.get_mqa_logits_metadata: {"cu_seq_len_k_end", "num_kv_tokens", "num_heads"},
    deep_gemm.get_paged_mqa_logits_metadata: {"block_size"},
}
# A placeholder takes no more than its size and device from a tensor.
PLACEHOLDERS = (deep_gemm.get_mqa_logits_metadata, deep_gemm.get_paged_mqa_logits_metadata, sglang.plan_topk_v2)
ANY_RANK = {(ks.IndexCache.read, "slots"), (ks.KVCache.read, "slots"), (vllm.persistent_topk, "lengths")}


class Wrong:
    """Of no type that any argument takes."""


def spoiled(value):
    """(how, the value, whether it may still be valid)."""
    yield "type", Wrong(), False
    yield "an array", np.zeros(3), False
    if isinstance(value, tuple):
        for index, part in enumerate(value):
            for how, bad, may_pass in spoiled(part):
                parts = (*value[:index], bad, *value[index + 1 :])
                yield f"part {index}: {how}", type(value)(*parts) if hasattr(value, "_fields") else parts, may_pass
    elif isinstance(value, torch.Tensor):
        yield "a list", [0], False
        yield "rank", value[None, None], False
        yield "no axis", value.flatten()[0], False
        yield "dtype", torch.zeros(value.shape, dtype=torch.complex64), False
        yield "kind", torch.zeros(value.shape, dtype=torch.int64 if value.is_floating_point() else torch.float64), False
        yield "device", value.to("meta"), False
        yield "layout", torch.zeros(value.shape).to_sparse().to(value.dtype), False
        if value.is_cuda:
            yield "the CPU", value.cpu(), True
        for axis, size in enumerate(value.shape):
            for other in (0, size + 1):
                shape = (*value.shape[:axis], other, *value.shape[axis + 1 :])
                yield f"size {other} of axis {axis}", torch.zeros(shape, dtype=value.dtype), True
    else:
        yield "a tensor", torch.zeros(2, dtype=torch.complex64), False
        for number in (-1, 0, 2.5, float("nan"), 2**40, 10**400):
            yield f"value {number!s:.9}", number, True


def call(function, arguments):
    arguments = dict(arguments)
    first = [arguments.pop("operation")] if function is ks.explain else []
    result = function(*first, **arguments)
    if function is ks.warm_up:
        with result:
            pass


def fault(function, arguments, name, may_pass):
    """What is wrong with the answer to a spoiled call. Of two that disagree, either may be named."""
    try:
        call(function, arguments)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        ours = SOURCE in Path(place.filename).parents and place.line.startswith("raise ")
        if not ours or not isinstance(error, (TypeError, ValueError)):
            return f"raw {error!r:.150} from {place.name}"
        names = inspect.signature(function).parameters if may_pass else [name]
        return None if any(re.search(rf"\b{one}\b", str(error).partition(";")[0]) for one in names) else repr(error)
    return None if may_pass else "accepted"


def name_of(function):
    return f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"


@pytest.fixture(params=["reference", "tuned", "portable", pytest.param("cuda", marks=pytest.mark.gpu)])
def path(request, monkeypatch):
    """The middle two plan and pack every launch as for an H100, and then drop it. New outputs hold zeros."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if request.param in ("tuned", "portable"):
        monkeypatch.setattr(devices, "gpu_of", lambda _: devices.Gpu((9, 0), 132, request.param == "portable"))
        monkeypatch.setattr(driver, "load", lambda *_: driver.Loaded(lambda *_: 0, None, 32, 0, 0, 0))
        monkeypatch.setattr(driver, "tensor_map", lambda *_: bytes(driver.TENSOR_MAP_BYTES))
        monkeypatch.setattr(torch, "empty_like", torch.zeros_like)
        monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    with torch.device("cuda" if request.param == "cuda" else "cpu"):
        yield


@pytest.mark.parametrize(
    ("function", "more"),
    [
        *((function, None) for function in ARGUMENTS),
        (ks.select_tokens, "candidates"),
        (ks.select_tokens, "candidates_out"),
    ],
    ids=lambda value: name_of(value) if callable(value) else value or "",
)
def test_each_spoiled_argument_is_refused_by_name(path, function, more):
    good, faults = ARGUMENTS[function]() | ({more: torch.zeros(2, 3, dtype=torch.int32)} if more else {}), []
    call(function, good)
    for name, parameter in inspect.signature(function).parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if variadic or name in IGNORED | IGNORED_BY.get(function, set()) | {"self"}:
            continue
        for how, bad, may_pass in spoiled(good.get(name, parameter.default)):
            loose = function in PLACEHOLDERS or ((function, name) in ANY_RANK and how in ("rank", "no axis"))
            may_pass |= loose and isinstance(bad, torch.Tensor)
            if found := fault(function, good | {name: bad}, name, may_pass):
                faults.append(f"{name}, {how}: {found}")
    assert not faults, "\n".join(faults)


def test_every_public_function_has_a_call():
    public = {getattr(module, name) for module in MODULES for name in module.__all__} - set(RECORDS)
    for cache in (ks.IndexCache, ks.LatentCache, ks.KVCache):
        public |= {getattr(cache, name) for name in dir(cache) if name[0] != "_" and callable(getattr(cache, name))}
    assert public | {ks.Batch.new_slots, ks.Batch.packed} == set(ARGUMENTS)
