"""One layer of a known model, on generated tensors."""

import statistics
from collections.abc import Callable

import torch
from rich.progress import Progress

from keysieve.testing.kernels import kernel_names
from keysieve.testing.outcome import InputError, Outcome, timed
from keysieve.testing.presets import PRESETS

DECODE_STEPS = 8
_FILLED_AT_ONCE = 16384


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
    preset = PRESETS[model]
    on_gpu = device.type == "cuda"
    context, requests = context or (32768 if on_gpu else 4096), requests or (4 if on_gpu else 1)
    prompt = context - DECODE_STEPS
    new = min(prompt, max(1, (4096 if on_gpu else 32) // requests))
    outcome = Outcome(
        f"{model}, {preset.heads} heads: {requests} × {context:,} tokens; "
        f"a prefill of {new:,} over {prompt - new:,} cached, then {DECODE_STEPS} decode steps",
        preset.scale,
    )

    torch.manual_seed(0)
    with device:
        layer, span = preset.layer(requests, context), max(1, _FILLED_AT_ONCE // requests)
        for first in progress.track(range(0, prompt - new, span), description="Filling the caches"):
            layer.fill(torch.arange(first, min(first + span, prompt - new)).expand(requests, -1))
        prefill, decode = layer.step(new), layer.step(1)
    for phase, step in (("prefill", prefill), ("decode", decode)):
        outcome.kernels |= {f"{phase} {stage}": name for stage, name in kernel_names(step.select, step.attend).items()}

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

    outcome.microseconds |= {f"decode {name}": statistics.median(one[name] for one in times) for name in stages}
    outcome.tensors = {"positions": prefill.chosen_positions(), "out": prefill.state.out, "lse": prefill.state.lse}
    return outcome
