"""One vLLM engine in this process, and what is measured on it."""

import collections
import random
import statistics
import time
from collections.abc import Sequence

import torch

from benchmarks.serving import models
from benchmarks.timing import require
from keysieve.integrations.engines.agreement import Agreement
from keysieve.integrations.engines.vllm.worker import COMPARE, REPORT, totals

_HEAD_START = 30_000_000  # cycles, in which the host queues a whole step, so that no layer waits for it
COMPARED = (300, 2500, 5000, 9000, 33000, 131072)


def layer_microseconds(kernels: Sequence[tuple[float, str]], layers: int, steps: int) -> float:
    """The GPU's time from one layer to the next, from the start and name of every kernel in some decode steps.

    A kernel that runs once in every layer marks them. Gaps between the steps are the host's, and do not count.
    """
    counts = collections.Counter(name for _, name in sorted(kernels))
    marker = next((name for name, count in counts.items() if count == layers * steps), None)
    if marker is None or layers < 2:
        raise ValueError(
            f"no kernel ran once in each of {layers} layers and {steps} steps; it takes two layers or more"
        )
    starts = sorted(start for start, name in kernels if name == marker)
    spans = [starts[first + layers - 1] - starts[first] for first in range(0, len(starts), layers)]
    return statistics.median(spans) / (layers - 1)


class Engine:
    """`options` are vLLM's. The plugin is on if the environment says so."""

    def __init__(self, model: str, **options: object) -> None:
        from vllm import LLM

        models.register_loader()
        self.llm, self._requests = LLM(model, skip_tokenizer_init=True, **options), 0
        self._engine = self.llm.llm_engine
        self.config = self._engine.vllm_config.model_config.hf_text_config

    def prompt(self, length: int, seed: object) -> list[int]:
        return random.Random(seed).choices(range(3, min(models.VOCABULARY, self.config.vocab_size)), k=length)

    def add(self, prompt: list[int], new_tokens: int) -> str:
        """Returns the request's name."""
        from vllm import SamplingParams

        self._requests += 1
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        self._engine.add_request(str(self._requests), {"prompt_token_ids": prompt}, sampling)
        return str(self._requests)

    def finish(self) -> float:
        """Runs what was added. Returns the milliseconds that it took."""
        began = time.perf_counter()
        while self._engine.has_unfinished_requests():
            self._engine.step()
        return (time.perf_counter() - began) * 1e3

    def first_token_ms(self, cached: int, new: int, seed: int) -> float:
        """The prefix is the same for every seed, so an earlier call has cached it."""
        self.add(self.prompt(cached, 0) + self.prompt(new, f"{new} {seed}"), 1)
        return self.finish()

    def decode_layer_us(self, requests: int, length: int, steps: int = 8) -> float:
        prompts = [self.prompt(length, f"{length} {seed}") for seed in range(requests)]
        for prompt in prompts:  # into the prefix cache, so that all then start to decode together
            self.add(prompt, 1)
        self.finish()
        for prompt in prompts:
            self.add(prompt, 4 * steps)
        for _ in range(steps):
            self._engine.step()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(steps):
                torch.cuda._sleep(_HEAD_START)
                self._engine.step()
            torch.cuda.synchronize()
        self.finish()
        events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        kernels = [(event.time_range.start, event.name) for event in events]
        return layer_microseconds(kernels, self.config.num_hidden_layers, steps)

    def traffic_ms(self, requests: int = 40, longest: int = 65536) -> float:
        """Requests of log-uniform lengths arrive while others run, and then one of twice the longest."""
        rng, began = random.Random(0), time.perf_counter()
        for seed in range(requests):
            self.add(self.prompt(round(longest ** rng.uniform(0.3, 1)), seed), rng.randint(8, 64))
            for _ in range(rng.randrange(6)):
                self._engine.step()
        self.add(self.prompt(2 * longest, requests), 8)
        self.finish()
        return (time.perf_counter() - began) * 1e3

    def compared(self, lengths: Sequence[int], new_tokens: int) -> dict[str, Agreement]:
        """By stage, with every call also run the engine's way."""
        self.llm.reset_prefix_cache()
        self.llm.collective_rpc(COMPARE, args=(True,))
        for length in lengths:
            self.add(self.prompt(length, length), new_tokens)
        self.finish()
        return totals(self.llm.collective_rpc(COMPARE, args=(False,)))

    def agreement(self) -> dict:
        found = collections.defaultdict(Agreement, self.compared(COMPARED, 16))
        require(not (faults := [one.fault for one in found.values() if one.fault]), "; ".join(faults))
        lists = found["indexer"] + found["topk"]
        return {
            "lists": lists.rows,
            "lists_that_differ": lists.tied_rows,
            "worst_error": found["attention"].worst_error,
        }

    def plugin_facts(self) -> dict:
        report, calls = self.llm.collective_rpc(REPORT)[0], collections.Counter()
        for stage, outcome, _, count in report["calls"]:
            calls[f"{stage} {outcome}"] += count
        return {"calls": dict(+calls), "given_up": report["faults"], "compiled_after_start_up": report["late_compiles"]}
