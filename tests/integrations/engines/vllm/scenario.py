"""Small models in a whole vLLM engine, each in a process of its own, as a plugin cannot be unloaded."""

import logging
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks.serving import models
from benchmarks.serving.engine import Engine
from keysieve.integrations.engines import plugin
from keysieve.integrations.engines.agreement import Agreement
from keysieve.integrations.engines.settings import STAGES
from keysieve.integrations.engines.vllm import worker
from keysieve.integrations.engines.vllm.synthetic import Steps
from keysieve.runtime import device, operation
from keysieve.runtime.gpu import Gpu
from keysieve.runtime.observe import observing

_COMMON = {"hidden_size": 128, "num_attention_heads": 2, "vocab_size": 256}
_LATENT = {"q_lora_rank": 64, "index_topk": 128, "index_n_heads": 32, "num_key_value_heads": 2, "intermediate_size": 64}
SMALL = {
    "deepseek-v3.2": _LATENT | {"layers": 2},
    "glm-5": _LATENT | {"layers": 3, "indexer_types": ["full", "shared", "full"]},
    "deepseek-v4": {"layers": 3, "q_lora_rank": 64, "o_lora_rank": 64, "index_topk": 16, "index_n_heads": 32},
    "minimax-m3": {"layers": 1, "index_topk_blocks": 2, "dense_intermediate_size": 64},
}
OPTIONS = {
    "load_format": models.LOAD_FORMAT,
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 96,
    "kv_cache_memory_bytes": 32 << 20,
    # These need a GPU.
    "enforce_eager": True,
    "enable_extensible_kv_cache": False,
    "compilation_config": {"custom_ops": ["none"]},
}


def config_of(model):
    return _COMMON | SMALL[model]


def start(model, stages="all", config=None, **options):
    """The engine, and what the plugin logs, but for the time that its check took."""
    os.environ["KEYSIEVE_PLUGIN"] = stages
    log = []

    def note(record):
        if not (message := record.getMessage()).startswith("keysieve compared"):
            log.append(message)

    logging.getLogger("vllm.keysieve").addFilter(note)  # the engine resets the handlers
    folder = tempfile.TemporaryDirectory()
    models.write_config(Path(folder.name), model, **config_of(model) | (config or {}))
    with folder:
        return Engine(folder.name, **OPTIONS | options), log


def kinds():
    return {(name, key) for name, one in operation.OPERATIONS.items() for key in one.resolved}


def on_hopper(calls):
    """(operation, back end, the arguments that it copies) for these calls, had they been on an H100."""
    found = set()

    def note(planned, _):
        found.add((name, planned.choice.backend, *planned.choice.call.copies.dtypes))

    operation.forget()
    with mock.patch.object(device, "gpu_of", return_value=Gpu.named("sm_90")), observing(note):
        for name, arguments in calls:
            operation.OPERATIONS[name].run(*arguments)
    return found


def shadowed(model, lengths, **options):
    """Serves some prompts, with each layer compared to the engine's."""
    engine, log = start(model, **options)
    warmed, calls, run = kinds(), [], operation.Operation.run

    def recording(self, *arguments):
        calls.append((self.name, arguments))
        run(self, *arguments)

    with mock.patch.object(operation.Operation, "run", recording):
        found = engine.compared(lengths, 6)
    late = sorted(map(repr, kinds() - warmed))
    return found | engine.plugin_facts() | {"late_kinds": late, "log": log, "hopper": on_hopper(calls)}


def assert_agrees(result, error=0.0, rows=100):
    """Our reference and the stand-ins both work in fp64, so only the engine's Triton kernels leave an error."""
    stages = [result[stage] for stage in STAGES if stage in result]
    assert [found.fault for found in stages] == [None] * len(stages)
    assert min(found.rows for found in stages) > rows
    assert sum(found.tied_rows for found in stages) == 0
    assert result.get("attention", Agreement()).worst_error <= error


def assert_nothing_fell_back(result):
    assert result["given_up"] == {}
    assert {call for call in result["calls"] if "queries" not in call} == {"attention served", "indexer served"}


def assert_served_all(result):
    assert_nothing_fell_back(result)
    assert result["late_kinds"] == []


class Generated(NamedTuple):
    """Each prompt's tokens and their log-probability, and by rank, how its calls went and why stages stepped back."""

    tokens: list
    calls: list
    faults: list


def _calls_and_faults(_):
    own = plugin.active
    return ({key[:2] for key in +own.calls}, {one: own.given_up[one] for one in own.faulty}) if own else (set(), {})


def generated(model, stages, **options):
    from vllm import SamplingParams

    engine, _ = start(model, stages, {"index_n_heads": 2}, **options)
    sampling = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, detokenize=False, logprobs=0)
    outputs = engine.llm.generate([{"prompt_token_ids": engine.prompt(n, n)} for n in (9, 200)], sampling)
    ranks = engine.llm.collective_rpc(_calls_and_faults)
    engine.llm.llm_engine.engine_core.shutdown()
    tokens = [(one.outputs[0].token_ids, one.outputs[0].cumulative_logprob) for one in outputs]
    return Generated(tokens, *map(list, zip(*ranks, strict=True)))


def with_caches_compared(model, **options):
    """Whether the check's steps wrote to the caches, whether those are then as before, and the requests left."""
    check, run, found = worker.check, Steps.run, {}

    def contents(runner):
        return torch.cat([torch.empty(0, dtype=torch.uint8).set_(one.untyped_storage()) for one in runner.kv_caches])

    def checking(*arguments):
        runner = arguments[-1].args[0].model_runner
        before = contents(runner)

        def running(steps):
            run(steps)
            found["written"] = not torch.equal(before, contents(runner))

        with mock.patch.object(Steps, "run", running):
            check(*arguments)
        found.update(same=torch.equal(before, contents(runner)), requests=len(runner.req_states.req_id_to_index))

    with mock.patch.object(worker, "check", checking):
        start(model, "all", {} if model == "minimax-m3" else {"index_n_heads": 2}, **options)
    return found


def forked(function, *arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments, **options).result()
