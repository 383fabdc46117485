"""python -m benchmarks.warm_up [MODEL...] [--json FILE]

Warms one model up from empty compile caches, and then counts the kernels that random traffic still compiles.
"""

import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

import keysieve as ks
from benchmarks.timing import chosen, require_gpu, write_rows
from benchmarks.traffic import Traffic
from keysieve.runtime import compiler
from keysieve.testing.presets import PRESETS

STEPS = 200


def measure(model: str) -> dict:
    with torch.device("cuda"):
        traffic, rng = Traffic(model), random.Random(0)
        calls = traffic.first_steps()
        began = time.perf_counter()
        with ks.warm_up():
            for call in calls:
                call()
        torch.cuda.synchronize()
        seconds, kernels = time.perf_counter() - began, len(compiler.binaries)
        for _ in range(STEPS):
            for call in traffic.random_step(rng):
                call()
        torch.cuda.synchronize()
    later = len(compiler.binaries) - kernels
    return {"shape": model, "kernels": kernels, "seconds": round(seconds, 1), "compiled_later": later}


def in_new_process(model: str, folder: str) -> dict:
    os.environ |= {compiler.CACHE_VARIABLE: f"{folder}/keysieve", "TRITON_CACHE_DIR": f"{folder}/triton"}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, (model,))


def main(
    models: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PRESETS)}. By default, all.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the rows here.")] = None,
) -> None:
    models = chosen("model", models, PRESETS)
    require_gpu()
    rows = []
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            cold, cached = in_new_process(model, folder), in_new_process(model, folder)
        rows.append(cold | {"seconds_cached": cached["seconds"], "cpus": len(os.sched_getaffinity(0))})
        print(rows[-1], flush=True)
        if json_file is not None:
            write_rows(json_file, rows)


if __name__ == "__main__":
    typer.run(main)
