"""One layer of a known model, on generated tensors."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from rich.progress import Progress
from torch import Tensor

import keysieve as ks
from keysieve.attention.sparse.launch import Source
from keysieve.cli.describe import kernel_names
from keysieve.cli.outcome import InputError, Outcome, check_attention, check_selection, timed
from keysieve.runtime.sizes import ceil_div

PAGE_SIZE = 64
INDEX_DIM = 128
DECODE_STEPS = 8
_FILLED_AT_ONCE = 16384


@dataclass(frozen=True)
class Preset:
    """`heads` is one GPU's share when the model is served on eight."""

    index_heads: int
    k: int
    heads: int
    width: int
    scale: float
    compression: int = 1
    window: int = 0  # recent raw tokens; models with a window have sinks too


PRESETS = {
    "deepseek-v3.2": Preset(index_heads=64, k=2048, heads=16, width=656, scale=192**-0.5),
    "glm-5": Preset(index_heads=32, k=2048, heads=8, width=656, scale=256**-0.5),
    "deepseek-v4": Preset(index_heads=64, k=512, heads=8, width=584, scale=512**-0.5, compression=4, window=128),
}


def preset_kernels(preset: Preset, device: torch.device, requests: int, new: int, tokens: int) -> dict[str, str]:
    return kernel_names(
        device, rows=requests * new, requests=requests,
        capacity=ceil_div(tokens, preset.compression * PAGE_SIZE) * PAGE_SIZE,
        index_shape=(preset.index_heads, INDEX_DIM), k=preset.k,
        attention_shape=(preset.heads, 1, 512, True), window=preset.window,
    )  # fmt: skip


class _Layer:
    """The caches of some requests, in shuffled pages."""

    def __init__(self, preset: Preset, requests: int, tokens: int) -> None:
        pages = ceil_div(tokens, preset.compression * PAGE_SIZE)
        self.preset, self.tokens = preset, tokens
        self.table = torch.randperm(requests * pages, dtype=torch.int32).view(requests, pages)
        self.index = ks.IndexCache.empty(requests * pages, PAGE_SIZE)
        self.latents = ks.LatentCache.empty(requests * pages, PAGE_SIZE, preset.width)
        self.raw = ks.LatentCache.empty(requests, tokens, preset.width) if preset.window else None
        self.sinks = torch.randn(preset.heads) if preset.window else None

    def slots(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """For token positions [requests, n]: the slot of the key that each completes, or -1, and its raw slot."""
        compression = self.preset.compression
        key = positions // compression
        slots = self.table.gather(1, key // PAGE_SIZE) * PAGE_SIZE + key % PAGE_SIZE
        raw_slots = positions + self.tokens * torch.arange(len(positions))[:, None]
        return torch.where((positions + 1) % compression == 0, slots, -1).flatten(), raw_slots.flatten()

    def write(self, slots: Tensor, raw_slots: Tensor, index_keys: Tensor, keys: Tensor) -> None:
        self.index.write(slots, index_keys)
        self.latents.write(slots, keys)
        if self.raw is not None:
            self.raw.write(raw_slots, keys)


class _Step:
    """`new` tokens for each request, in buffers that stay in place, as a CUDA graph needs."""

    def __init__(self, layer: _Layer, new: int) -> None:
        preset, requests = layer.preset, len(layer.table)
        rows, dim = requests * new, layer.latents.dim
        self.layer, self.new = layer, new
        self.batch = ks.Batch(layer.table, torch.zeros(requests, dtype=torch.int32), compression=preset.compression)
        shapes = [(preset.index_heads, INDEX_DIM), (preset.index_heads,), (INDEX_DIM,), (preset.heads, dim), (dim,)]
        self.inputs = [torch.empty(rows, *shape, dtype=torch.bfloat16) for shape in shapes]
        self.index_q, self.weights, self.index_keys, self.q, self.keys = self.inputs
        self.key_slots, self.raw_slots = torch.empty(2, rows, dtype=torch.int64)
        self.positions, self.slots = torch.empty(2, rows, preset.k, dtype=torch.int32)
        self.window = torch.empty(rows, preset.window, dtype=torch.int32)
        out = torch.empty(rows, preset.heads, 512, dtype=torch.bfloat16)
        self.state = ks.AttentionState(out, torch.empty(rows, preset.heads))
        self.sources: list[Source] = [(layer.latents, self.slots)]
        if layer.raw is not None:
            self.sources.append((layer.raw, self.window))

    def generate(self, length: int) -> None:
        """Fresh inputs for the last tokens of requests of this length."""
        for tensor in self.inputs:
            tensor.normal_()
        self.batch.lengths.fill_(length)
        with self.q.device:
            positions = torch.arange(length - self.new, length).expand(self.batch.requests, -1)
            self.key_slots[:], self.raw_slots[:] = self.layer.slots(positions)
            back = torch.arange(self.layer.preset.window)
        self.window[:] = torch.where(back <= positions.reshape(-1, 1), self.raw_slots[:, None] - back, -1)

    def stages(self) -> dict[str, Callable[[], object]]:
        layer, preset = self.layer, self.layer.preset
        chosen, extra = ks.Selection(self.positions, self.slots), self.sources[1] if preset.window else None
        return {
            "write": lambda: layer.write(self.key_slots, self.raw_slots, self.index_keys, self.keys),
            "score and select": lambda: ks.select_tokens(
                self.index_q, self.weights, layer.index, self.batch, preset.k, out=chosen
            ),
            "attend and reduce": lambda: ks.sparse_attention(
                self.q, layer.latents, self.slots, scale=preset.scale, sinks=layer.sinks, extra=extra, out=self.state
            ),
        }

    def check(self, outcome: Outcome) -> None:
        layer = self.layer
        check_selection(outcome, self.index_q, self.weights, layer.index, self.batch, self.positions)
        check_attention(outcome, self.q, self.sources, layer.preset.scale, layer.sinks, self.state.out)


def _replay_of(stage: Callable[[], object]) -> Callable[[], object]:
    stage()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stage()
    return graph.replay


def run_preset(
    model: str, context: int | None, requests: int | None, device: torch.device, progress: Progress
) -> Outcome:
    """Caches a prefix, prefills a chunk after it, and decodes until each request holds `context` tokens."""
    if model not in PRESETS:
        raise InputError(f"--model is {model!r}; it takes {', '.join(PRESETS)}")
    on_gpu, preset = device.type == "cuda", PRESETS[model]
    context, requests = context or (32768 if on_gpu else 4096), requests or (4 if on_gpu else 1)
    prompt = context - DECODE_STEPS
    new = min(prompt, max(1, (4096 if on_gpu else 32) // requests))
    outcome = Outcome(
        f"{model}, {preset.heads} heads: {requests} × {context:,} tokens; "
        f"a prefill of {new:,} over {prompt - new:,} cached, then {DECODE_STEPS} decode steps"
    )
    for phase, count in (("prefill", new), ("decode", 1)):
        names = preset_kernels(preset, device, requests, count, context)
        outcome.kernels |= {f"{phase} {stage}": name for stage, name in names.items()}

    torch.manual_seed(0)
    with device:
        layer, span = _Layer(preset, requests, context), max(1, _FILLED_AT_ONCE // requests)
        for first in progress.track(range(0, prompt - new, span), description="Filling the caches"):
            slots, raw_slots = layer.slots(torch.arange(first, min(first + span, prompt - new)).expand(requests, -1))
            layer.write(
                slots, raw_slots, torch.randn(len(slots), INDEX_DIM), torch.randn(len(slots), layer.latents.dim)
            )

        prefill, decode = _Step(layer, new), _Step(layer, 1)

    # The stages run outside `with device`, which would slow every call on the host.
    prefill.generate(prompt)
    for name, stage in progress.track(prefill.stages().items(), description="Prefill"):
        _, outcome.microseconds[f"prefill {name}"] = timed(stage, device)
    prefill.check(outcome)

    decode.generate(prompt + 1)
    stages = {name: _replay_of(stage) if on_gpu else stage for name, stage in decode.stages().items()}
    times = []
    for length in progress.track(range(prompt + 1, context + 1), description="Decode"):
        decode.generate(length)
        times.append({name: timed(stage, device)[1] for name, stage in stages.items()})
    decode.check(outcome)

    outcome.microseconds |= {f"decode {name}": statistics.median(step[name] for step in times) for name in stages}
    outcome.tensors = {"positions": prefill.positions, "out": prefill.state.out, "lse": prefill.state.lse}
    return outcome
