"""Small models in a whole vLLM engine, each in a process of its own, as a plugin cannot be unloaded."""

import logging
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from benchmarks.serving import models
from benchmarks.serving.engine import Engine
from keysieve.integrations.engines import plugin
from keysieve.runtime import device, operation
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
    """The engine, and what the plugin logs. Interpreting the engine's own query kernel would take most of the time."""
    os.environ["KEYSIEVE_PLUGIN"] = stages
    log = []
    logging.getLogger("vllm.keysieve").addFilter(lambda record: log.append(record.getMessage()))  # it resets handlers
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
    with mock.patch.object(device, "gpu_of", return_value=device.Gpu((9, 0), 132, False)), observing(note):
        for name, arguments in calls:
            operation.OPERATIONS[name].run(*arguments)
    return found


def shadowed(model, lengths, queries=False, **options):
    """Serves some prompts, with each layer compared to the engine's."""
    engine, log = start(model, **options)
    warmed, calls, run = kinds(), [], operation.Operation.run

    def recording(self, *arguments):
        calls.append((self.name, arguments))
        run(self, *arguments)

    with mock.patch.object(operation.Operation, "run", recording):
        agreement = engine.agreement(lengths, 6, queries)
    late = sorted(map(repr, kinds() - warmed))
    return agreement | engine.plugin_facts() | {"late_kinds": late, "log": log, "hopper": on_hopper(calls)}


def assert_agrees(result, error=0.0):
    """Our reference and the stand-ins both work in fp64, so only the engine's Triton kernels leave an error."""
    assert result["lists"] > 100
    assert result["rows"] > 100
    assert result["lists_that_differ"] == 0
    assert result["worst_error"] <= error


def assert_nothing_fell_back(result):
    assert {call for call in result["calls"] if "queries" not in call} == {"attention served", "indexer served"}


def assert_served_all(result):
    assert_nothing_fell_back(result)
    assert result["late_kinds"] == []


def with_a_long_warm_up_step(*arguments, **options):
    """As on default flags, where it sizes the cache. DeepSeek-V4 does not select in shorter ones."""
    from vllm.v1.worker.gpu.warmup import run_mixed_prefill_decode_warmup

    def step(worker):
        steps = worker.execute_model, worker.sample_tokens
        run_mixed_prefill_decode_warmup(worker.model_runner, *steps, 80, prefill_only_fallback=True)

    with mock.patch("vllm.v1.worker.gpu_worker.kernel_warmup", torch.inference_mode()(step)):
        return shadowed(*arguments, **options)


def generated(model, stages, **options):
    from vllm import SamplingParams

    engine, _ = start(model, stages, {"index_n_heads": 2}, **options)
    sampling = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, detokenize=False, logprobs=0)
    outputs = engine.llm.generate([{"prompt_token_ids": engine.prompt(n, n)} for n in (9, 200)], sampling)
    calls = engine.llm.collective_rpc(lambda _: dict(plugin.active.calls) if plugin.active else {})
    engine.llm.llm_engine.engine_core.shutdown()
    return [(one.outputs[0].token_ids, one.outputs[0].cumulative_logprob) for one in outputs], calls


def forked(function, *arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments, **options).result()
