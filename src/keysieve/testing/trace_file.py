"""Reading one layer's tensors from a safetensors file. docs/formats.md defines the format."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

import keysieve as ks
from keysieve.caches.latent import DIMS, VALUE_DIM
from keysieve.formats.fp8_index import FP8_INDEX
from keysieve.runtime import checks
from keysieve.runtime.sizes import ceil_div
from keysieve.testing.outcome import InputError

PAGE_SIZE = 64
AXES = {
    "index_q": ("queries", "index heads", "index dim"),
    "index_weights": ("queries", "index heads"),
    "index_k": ("keys", "index dim"),
    "q": ("queries", "heads", "dim"),
    "k": ("keys", "KV heads", "dim"),
    "v": ("keys", "KV heads", "value dim"),
    "dense_out": ("queries", "heads", "value dim"),
}


@dataclass(frozen=True)
class Trace:
    """The queries are the last tokens of the sequence."""

    scale: float
    scale_from: str
    index_q: Tensor
    index_weights: Tensor
    index_k: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    dense_out: Tensor | None = None


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    if not path.is_file():
        raise InputError("it is a folder" if path.is_dir() else "no such file")
    try:
        with safe_open(path, framework="pt", device="cpu") as file:
            names = set(file.keys())
            return {name: file.get_tensor(name) for name in AXES if name in names}, file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"it is truncated or not a safetensors file ({error})") from error
    except OSError as error:
        raise InputError(f"it cannot be read ({error})") from error


def _check_shapes(tensors: dict[str, Tensor]) -> None:
    sizes: dict[str, tuple[int, str]] = {}
    for name, tensor in tensors.items():
        if tensor.dim() != len(AXES[name]) or not tensor.numel():
            raise InputError(f"{name} has shape {list(tensor.shape)}; it takes a non-empty [{', '.join(AXES[name])}]")
        for axis, size in zip(AXES[name], tensor.shape, strict=True):
            agreed, first = sizes.setdefault(axis, (size, name))
            if size != agreed:
                raise InputError(f"{name} has shape {list(tensor.shape)}, so {axis} = {size}, but {first} has {agreed}")
    size_of = {axis: size for axis, (size, _) in sizes.items()}
    if size_of["queries"] > size_of["keys"]:
        raise InputError(
            f"it has {size_of['queries']} queries but {size_of['keys']} keys; each query needs its own key"
        )
    if size_of["heads"] % size_of["KV heads"]:
        raise InputError(f"q has {size_of['heads']} heads; it takes a multiple of k's {size_of['KV heads']} KV heads")
    limits = {"keys": checks.MAX_KEYS, "index dim": checks.MAX_HEAD_DIM}
    if size_of["dim"] in DIMS:
        if size_of["KV heads"] != 1 or not torch.equal(tensors["v"].float(), tensors["k"][..., :VALUE_DIM].float()):
            raise InputError(f"k has dim = {size_of['dim']}, a latent's; it takes one KV head, and v = k[..., :512]")
    else:
        limits |= dict.fromkeys(("dim", "value dim"), checks.MAX_HEAD_DIM)
    for axis, limit in limits.items():
        if size_of[axis] > limit:
            raise InputError(f"{sizes[axis][1]} has {axis} = {size_of[axis]}; it takes at most {limit}")


def _scale(metadata: dict[str, str], dim: int) -> tuple[float, str]:
    """And where it comes from."""
    if "scale" not in metadata:
        has = f", only {', '.join(sorted(metadata))}" if metadata else ""
        return dim**-0.5, f"1 / sqrt({dim}), as the metadata has no scale{has}"
    try:
        scale = float(metadata["scale"])
        checks.number("scale", scale)
    except ValueError:
        raise InputError(f"its metadata gives the scale {metadata['scale']!r}; it takes a finite fp32 number") from None
    return scale, "from the metadata"


def load_trace(path: Path, device: torch.device) -> Trace:
    """Raises an `InputError` that names the file and the cause."""
    try:
        tensors, metadata = _read(path)
        if missing := [name for name in AXES if name not in tensors and name != "dense_out"]:
            raise InputError(f"it has no tensor named {', '.join(missing)}")
        for name, tensor in tensors.items():
            if tensor.dtype not in checks.FLOATS:
                raise InputError(f"{name} has dtype {tensor.dtype}; it takes fp32, fp16 or bf16")
            if not tensor.isfinite().all():
                raise InputError(f"{name} holds NaN or infinite values")
            if tensor.dim() == len(AXES[name]) + 1 and len(tensor) == 1:
                tensors[name] = tensor[0]
        _check_shapes(tensors)
        scale, source = _scale(metadata, tensors["q"].shape[2])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return Trace(scale, source, **{name: tensor.to(device) for name, tensor in tensors.items()})


def index_of(trace: Trace) -> tuple[Tensor, Tensor, ks.IndexCache, ks.Batch]:
    """The arguments of `index_scores`. A dim of 128 is quantised as vLLM serves it; any other runs in bf16."""
    (tokens, dim), device = trace.index_k.shape, trace.index_k.device
    pages = ceil_div(tokens, PAGE_SIZE)
    packed = dim == FP8_INDEX.dim()
    cache = ks.IndexCache.empty(pages, PAGE_SIZE, dim, format=FP8_INDEX.name if packed else "bf16", device=device)
    cache.write(torch.arange(tokens, device=device), trace.index_k, power_of_two_scales=True)
    table = torch.arange(pages, dtype=torch.int32, device=device)[None]
    if packed:
        q, weights = ks.quantize_index_queries(trace.index_q, trace.index_weights, power_of_two_scales=True)
    else:
        q, weights = trace.index_q.bfloat16(), trace.index_weights
    return q, weights, cache, ks.Batch(table, table.new_tensor([tokens]))


def attention_of(trace: Trace) -> tuple[Tensor, ks.LatentCache | ks.KVCache]:
    """The queries and a cache of one page: fp16 if all of them are and they are not latents, and otherwise bf16."""
    if trace.k.shape[2] in DIMS:
        return trace.q.bfloat16(), ks.LatentCache(trace.k.bfloat16()[None, :, 0])
    dtype = torch.float16 if trace.q.dtype == trace.k.dtype == trace.v.dtype == torch.float16 else torch.bfloat16
    return trace.q.to(dtype), ks.KVCache(trace.k.to(dtype)[None], trace.v.to(dtype)[None])
