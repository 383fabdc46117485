"""python -m benchmarks.serving MODEL [--json FILE]

Starts vLLM twice on one GPU, stock and with the plugin. The two load together, and are then timed in turn.
"""

import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import rich
import torch
import typer
from rich.table import Table

from benchmarks.serving import engine as engines
from benchmarks.serving import models, server
from benchmarks.serving.shadow import take_one_share
from benchmarks.timing import write_rows

PARTS = ("traffic", "prompts", "turns", "decode", "agreement")
_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def measure(engine: engines.Engine, parts: list[str], plugged: bool) -> dict:
    """Traffic goes first, so that it shows any kernel that start-up did not compile."""
    times = {}
    if "traffic" in parts:
        times["40 mixed requests and one of 128K, ms"] = engine.traffic_ms()
    for length in engines.PROMPTS * ("prompts" in parts):
        times[f"first token 0+{length}, ms"] = engine.first_token_ms(0, length, 1 if length > 8192 else 5)
    for cached, new in engines.TURNS * ("turns" in parts):
        times[f"first token {cached}+{new}, ms"] = engine.first_token_ms(cached, new, 11)
    for requests, length in engines.DECODES * ("decode" in parts):
        times[f"decode layer {requests}x{length}, µs"] = engine.decode_layer_us(requests, length)
    facts = engine.plugin_facts() if plugged else {}
    return {"times": times} | facts | ({"agreement": engine.agreement()} if plugged and "agreement" in parts else {})


def in_own_process(stages: str, model: str, options: dict, parts: list[str], share: bool, started, turn) -> dict:
    os.environ |= {"KEYSIEVE_PLUGIN": stages, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    try:
        if share:
            take_one_share(rank=3, ranks=8)
        engine = engines.Engine(model, **options)
    except BaseException:
        started.abort()
        raise
    started.wait()
    with turn:
        return measure(engine, parts, bool(stages))


def side_by_side(stages: str, *arguments: object) -> list[dict]:
    """The stock engine's results, and the plugin's."""
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as shared, ProcessPoolExecutor(2, spawning) as pool:
        turns = shared.Barrier(2), shared.Lock()
        runs = [pool.submit(in_own_process, setting, *arguments, *turns) for setting in ("", stages)]
        if failures := [failure for run in runs if (failure := run.exception())]:
            raise min(failures, key=lambda failure: type(failure).__name__ == "BrokenBarrierError")
        return [run.result() for run in runs]


def main(
    model: Annotated[str, typer.Argument(help=f"A checkpoint's folder, or one of {', '.join(models.MODELS)}.")],
    layers: Annotated[int, typer.Option(min=2, help="Of a random model.")] = 16,
    stages: Annotated[str, typer.Option(help="The value of KEYSIEVE_PLUGIN.")] = "all",
    parts: Annotated[str, typer.Option(help="What to measure.")] = ",".join(PARTS),
    options: Annotated[str, typer.Option(help='More of vLLM\'s, as JSON: {"kv_cache_dtype": "fp8"}')] = "{}",
    cache_gib: Annotated[int, typer.Option(min=1, help="Each engine's KV cache.")] = 12,
    share: Annotated[bool, typer.Option(help="Shard prefill queries as one rank in eight.")] = False,
    serve: Annotated[bool, typer.Option(help="Only ask `vllm serve` for one completion, with the plugin.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the rows here.")] = None,
) -> None:
    if model not in models.MODELS and not Path(model, "config.json").is_file():
        raise typer.BadParameter(f"{model} is no folder with a config.json, and none of {', '.join(models.MODELS)}")
    if unknown := set(parts.split(",")) - set(PARTS):
        raise typer.BadParameter(f"no part is named {', '.join(unknown)}; there are {', '.join(PARTS)}")
    settings = {"max_model_len": 163840, "max_num_seqs": 32, "max_num_batched_tokens": 8192} | json.loads(options)
    if not torch.cuda.is_available():
        raise SystemExit("error: the benchmarks need an NVIDIA GPU")
    os.environ |= _OFFLINE
    with tempfile.TemporaryDirectory() as folder:
        path = folder if model in models.MODELS else model
        if model in models.MODELS:
            models.write_config(Path(folder), model, layers)
            settings["load_format"] = "dummy" if serve else models.LOAD_FORMAT
        if serve:
            rich.print(server.answer(path, stages, settings))
            return
        # The fraction is then only what must be free at start-up.
        settings |= {"kv_cache_memory_bytes": cache_gib << 30, "gpu_memory_utilization": 0.02}
        stock, ours = side_by_side(stages, path, settings, parts.split(","), share)
    table, rows = Table("", "Stock", "keysieve", "Ratio", title=model), []
    for shape, time in ours.pop("times").items():
        rows.append({"model": model, "shape": shape, "stock": stock["times"][shape], "keysieve": time})
        table.add_row(shape, f"{stock['times'][shape]:,.1f}", f"{time:,.1f}", f"{stock['times'][shape] / time:.2f}×")
    rich.print(table, ours)
    if json_file is not None:
        write_rows(json_file, [*rows, {"model": model, "shape": "checks", "options": json.loads(options)} | ours])


if __name__ == "__main__":
    typer.run(main)
