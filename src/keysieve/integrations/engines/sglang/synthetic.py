"""Steps that a scheduler runs at start-up, before it has a prefix cache. Its memory probe makes its own alike."""

import array
import contextlib
import random
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from keysieve.errors import Unsupported
from keysieve.integrations.engines.check import SHORT_PROMPT


class Steps:
    """A long prompt in chunks, of which the last has a short prompt beside it; and then both in decode."""

    def __init__(self, scheduler: Any, eager_runner: Any, length: int) -> None:
        from sglang.srt.managers.scheduler_components import post_capture_transient
        from sglang.srt.runtime_context import get_model, get_parallel, get_schedule

        if get_parallel().pp_size > 1 or not scheduler.model_config.is_generation:
            raise Unsupported("it takes a model that generates, without pipeline parallelism")
        if get_model().is_startup_weight_load_overlap:
            raise Unsupported("the weights are loaded only after the graphs are captured")
        self._scheduler, self._runner, self._eager = scheduler, scheduler.tp_worker.model_runner, eager_runner
        self._engines, self._page_size = post_capture_transient, get_schedule().page_size
        self._lengths = [length, min(SHORT_PROMPT, length)][: self._runner.req_to_token_pool.size]
        most = get_schedule().chunked_prefill_size
        tokens = min(length * 3 // 4, most - SHORT_PROMPT if most and most > 0 else length)
        self._chunk = max(1, tokens // self._page_size) * self._page_size

    def fit(self) -> bool:
        needed = sum(length + 2 * self._page_size for length in self._lengths)
        return bool(needed <= self._runner.token_to_kv_pool_allocator.available_size())

    def run(self) -> None:
        long, *short = requests = [self._request(length) for length in self._lengths]
        try:
            for start in range(0, self._lengths[0], self._chunk):
                long.prefix_len, long.extend_end = start, min(start + self._chunk, self._lengths[0])
                batch = self._batch([long, *short * (long.extend_end == self._lengths[0])])
                batch.prepare_for_extend()
                self._runner.sampling_params_pool.write(batch.reqs)
                if batch.input_ids is None:
                    batch.input_ids, batch.prefill_input_ids_cpu = batch.prefill_input_ids_cpu.to(batch.device), None
                self._forward(batch)
            for request in requests:
                request.output_ids.append(request.origin_input_ids[0])
            batch.prepare_for_decode()
            batch.input_ids = torch.tensor([request.output_ids[0] for request in requests], device=batch.device)
            self._forward(batch)
        finally:
            self._runner.req_to_token_pool.clear()
            self._runner.token_to_kv_pool_allocator.clear()

    def _request(self, length: int) -> Any:
        from sglang.srt.managers.req import Req
        from sglang.srt.sampling.sampling_params import SamplingParams

        tokens = array.array("q", random.Random(length).choices(range(self._runner.model_config.vocab_size), k=length))
        sampling = SamplingParams(temperature=0, max_new_tokens=2)
        request = Req(rid=f"keysieve-{length}", origin_input_text="", origin_input_ids=tokens, sampling_params=sampling)
        request.full_untruncated_fill_ids, request.extend_end, request.logprob_start_len = tokens[:], length, -1
        return request

    def _batch(self, requests: list[Any]) -> Any:
        from sglang.srt.managers.schedule_batch import ScheduleBatch
        from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

        runner = self._runner
        pools = {name: getattr(runner, name) for name in ("req_to_token_pool", "token_to_kv_pool_allocator")}
        return ScheduleBatch.init_new(
            reqs=requests,
            tree_cache=self._engines._ProbeTreeCache(page_size=self._page_size, device=runner.device, **pools),
            model_config=runner.model_config,
            spec_algorithm=SpeculativeAlgorithm.NONE,
            **pools,
        )

    def _forward(self, batch: Any) -> None:
        from sglang.srt.model_executor.forward_batch_info import ForwardBatch

        self._engines._prepare_launch(batch, self._runner)
        self._engines._back_used_slots(self._scheduler, batch)
        self._runner.forward(ForwardBatch.init_new(batch, self._runner, return_hidden_states_before_norm=False))

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """The pages are free again after each run. The model runner gets its own runners only after the capture."""
        runners = {"eager_runner": self._eager, "prefill_cuda_graph_runner": None, "decode_cuda_graph_runner": None}
        with mock.patch.multiple(self._runner, create=True, **runners), torch.no_grad():
            yield
