"""Two engines on one GPU, stock and with the plugin. They load together, and then take every measurement in turn."""

import multiprocessing
import os
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.serving.engine import Engine
from benchmarks.serving.one_share import take_one_share

PARTS = ("traffic", "turns", "prompts", "decode", "agreement")
TURNS = ((0, 256), (0, 1024), (32768, 128), (32768, 512))  # cached and new tokens
PROMPTS = {4096: 9, 32768: 3, 131072: 1}  # tokens, and how often
DECODES = ((1, 131072), (1, 32768), (8, 32768), (32, 16384), (128, 8192), (256, 4096))  # requests, their length
_TURN_REPEATS = 25

_engine: Engine  # in each of the two processes


def _start(stages: str, model: str, options: dict, share: bool) -> None:
    global _engine
    os.environ |= {"KEYSIEVE_PLUGIN": stages, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    if share:
        take_one_share(rank=3, ranks=8)
    _engine = Engine(model, **options)
    torch.cuda.empty_cache()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])  # short turns wait for the host, and cores differ


def _call(method: str, *arguments: object):
    return getattr(_engine, method)(*arguments)


class Pair:
    """Its constructor returns at once, and `wait` when both engines have started."""

    def __init__(self, stages: str, model: str, options: dict, share: bool = False) -> None:
        self._processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(2)]
        settings = zip(self._processes, ("", stages), strict=True)
        self._starts = [process.submit(_start, setting, model, options, share) for process, setting in settings]

    def wait(self) -> None:
        for start in self._starts:
            start.result()

    def close(self) -> None:
        for process in self._processes:
            process.shutdown()

    def _row(self, shape: str, method: str, calls: Sequence[tuple], unmeasured: int = 0) -> dict:
        """The medians. In the first `unmeasured` calls the engine may compile kernels of its own."""
        times = [[process.submit(_call, method, *call).result() for process in self._processes] for call in calls]
        stock, ours = (round(statistics.median(each), 2) for each in zip(*times[unmeasured:], strict=True))
        return {"shape": shape, "stock": stock, "keysieve": ours}

    def _first_token(self, cached: int, new: int, repeats: int) -> dict:
        calls = [(cached, new, seed) for seed in range(repeats + (repeats > 1))]
        return self._row(f"first token {cached}+{new}, ms", "first_token_ms", calls, len(calls) - repeats)

    def rows(self, parts: Sequence[str]) -> Iterator[dict]:
        """Traffic goes first, so that it shows any kernel that start-up did not compile."""
        if "traffic" in parts:
            yield self._row("40 mixed requests and one of 128K, ms", "traffic_ms", [()])
        if "turns" in parts:
            yield from (self._first_token(cached, new, _TURN_REPEATS) for cached, new in TURNS)
        if "prompts" in parts:
            yield from (self._first_token(0, length, repeats) for length, repeats in PROMPTS.items())
        if "decode" in parts:
            yield from (
                self._row("decode layer {}x{}, µs".format(*shape), "decode_layer_us", [shape]) for shape in DECODES
            )

    def checks(self, with_agreement: bool) -> dict:
        ours = self._processes[1]
        agreement = {"agreement": ours.submit(_call, "agreement").result()} if with_agreement else {}
        return {"shape": "checks"} | ours.submit(_call, "plugin_facts").result() | agreement
