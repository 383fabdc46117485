"""The soak, with its progress and its verdict."""

import time

import torch
from rich.progress import Progress

from keysieve.runtime import compiler
from keysieve.runtime.device import describe
from keysieve.testing.soak.cases import CASES
from keysieve.testing.soak.run import Soak, compile_side_by_side, launches_of, trials_of
from keysieve.testing.soak.trials import MODES


def run_soak(seconds: float, streams: int, device: torch.device, progress: Progress) -> tuple[list[str], str]:
    """What differed, and a summary."""
    torch.manual_seed(0)
    with device:
        trials, soak = list(trials_of(CASES)), Soak(streams)
    launches = launches_of(trials)
    for _ in progress.track(compile_side_by_side(launches), len(launches), description="Compiling"):
        pass
    for trial in progress.track(trials, description="Quiet runs"):
        soak.add(trial)

    task, start = progress.add_task("Soaking", total=seconds), time.monotonic()
    while True:
        soak.run_a_round()
        replays, eager = (sum(trial.runs[mode] for trial in trials) for mode in MODES)
        elapsed = time.monotonic() - start
        progress.update(task, completed=elapsed, description=f"{replays:,} replays")
        if elapsed >= seconds:
            break
    faults = [fault for trial in trials if (fault := trial.fault())]
    verdict = f"{len(faults)} of {len(trials)} cases" if faults else f"None of {len(trials)} cases"
    return faults, (
        f"{verdict} differed from a quiet run, in {replays:,} replays and {eager:,} eager runs of {len(launches)} "
        f"kernels on {streams} streams.\nDevice: {describe(device)}, with NVRTC {compiler.nvrtc_version()}"
    )
