"""A small DeepSeek-V3.2 in SGLang's own scheduler. Each runs in a new process, which it changes for good."""

import array
import multiprocessing
import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks.serving import models
from keysieve.integrations.engines import plugin
from tests.integrations.engines.sglang import hopper
from tests.integrations.engines.vllm.scenario import config_of

OPTIONS = {
    "skip_tokenizer_init": True,
    "load_format": "dummy",
    "context_length": 1024,
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "chunked_prefill_size": 192,
    "grammar_backend": "none",
    "disable_cuda_graph": True,
    "disable_overlap_schedule": True,
    "sampling_backend": "pytorch",
}


class Generated(NamedTuple):
    """Each prompt's tokens and log-probabilities, how the calls went, why stages stepped back, and our metrics."""

    tokens: list
    calls: set
    faults: dict
    metrics: dict


def _start(folder, config, options):
    from sglang.srt.managers import scheduler
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import PortArgs, ServerArgs

    models.write_config(Path(folder), "deepseek-v3.2", **config)
    load_plugins()
    arguments = ServerArgs(model_path=folder, **OPTIONS | options)
    arguments.resolve_once()
    scheduler.publish(arguments, role="scheduler", ranks=scheduler.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    with mock.patch(
        "sglang.srt.model_loader.loader.initialize_dummy_weights", lambda model, **_: models.randomise(model)
    ):
        started = scheduler.Scheduler(arguments, PortArgs.init_new(arguments))
    started.get_init_info()
    return started


def _request(length):
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    sampling = SamplingParams(temperature=0, max_new_tokens=6, ignore_eos=True)
    sampling.normalize(None)
    return TokenizedGenerateReqInput(
        rid=str(length),
        input_ids=array.array("q", random.Random(length).choices(range(3, 256), k=length)),
        sampling_params=sampling,
        return_logprob=True,
        logprob_start_len=-1,
        top_logprobs_num=0,
        stream=False,
        **dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")),
    )


def _metrics(folder):
    from prometheus_client.multiprocess import MultiProcessCollector

    every = [one for family in MultiProcessCollector(mock.Mock(), folder).collect() for one in family.samples]
    own = [one for one in every if one.name.startswith("keysieve")]
    return {(one.name, *(one.labels.get(label) for label in ("stage", "outcome", "result"))): one.value for one in own}


def _generate(variables, set_up, fault, config, lengths, options):
    folder = tempfile.TemporaryDirectory()
    os.environ |= variables | {"PROMETHEUS_MULTIPROC_DIR": folder.name}
    set_up()
    fault()
    with folder, torch.no_grad(), mock.patch("keysieve.integrations.engines.sglang.scheduler._RECORD_EVERY", 0):
        scheduler = _start(folder.name, config, options)
        scheduler.process_input_requests(list(map(_request, lengths)))
        requests = list(scheduler.waiting_queue)
        while not all(request.finished() for request in requests):  # as its event loop does
            plan = scheduler.get_next_batch_to_run(
                running_batch=scheduler.running_batch, last_batch=scheduler.last_batch
            )
            scheduler.running_batch, batch = plan.running_batch, plan.batch_to_run
            scheduler.process_batch_result(batch, scheduler.run_batch(batch))
            scheduler.last_batch = batch
        tokens = [(list(one.output_ids), list(one.logprob.output_token_logprobs_val)) for one in requests]
        own = plugin.active or plugin.Plugin("sglang", "")
        faults = {stage: own.given_up[stage] for stage in own.faulty}
        return Generated(tokens, {key[:2] for key in +own.calls}, faults, _metrics(folder.name))


def generated(stages, fault=bool, config=None, variables=None, set_up=hopper.pretend, lengths=(9, 300), **options):
    variables, config = {"KEYSIEVE_PLUGIN": stages} | (variables or {}), config or config_of("deepseek-v3.2")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_generate, variables, set_up, fault, config, lengths, options).result()
