"""Steps that a worker runs at start-up, before there is a scheduler. The engine's warm-up makes its own alike."""

import collections
import contextlib
import random
from collections.abc import Iterator
from typing import Any

import torch

from keysieve.errors import Unsupported
from keysieve.integrations.engines.check import SHORT_PROMPT
from keysieve.runtime.sizes import ceil_div


class Steps:
    """A short prompt; a long one in chunks, beside the first's decode rows; and both in decode, with drafts."""

    def __init__(self, worker: Any, length: int) -> None:
        from vllm.v1.worker.gpu import warmup

        self._worker, self._runner, self._engines = worker, worker.model_runner, warmup
        runner, config = self._runner, worker.vllm_config
        if runner.is_pooling_model:
            raise Unsupported("it takes a model that generates")
        self._drafts = config.num_scheduled_spec_tokens
        self._decode_rows = runner.decode_query_len if self._drafts else 1
        reserved = 2 * config.speculative_config.max_num_new_slots_for_drafting if config.speculative_config else 0
        self._chunk = min(runner.max_num_tokens - reserved - 1, length - length // 4)
        self._prompts = {"keysieve-short": min(SHORT_PROMPT, self._chunk // 2)} if runner.max_num_reqs > 1 else {}
        self._prompts["keysieve-long"] = length

        groups, count = runner.kv_cache_config.kv_cache_groups, warmup._warmup_block_counter(runner)
        pools = getattr(runner.kv_cache_config, "block_pool_ids", [0] * len(groups))  # from vLLM 0.36
        self._ends: dict[int, int] = collections.defaultdict(lambda: 1)  # block 0 is the null block
        self._blocks: dict[str, list[list[int]]] = {name: [] for name in self._prompts}
        for name, tokens in self._prompts.items():
            decoded = self._decode_rows + (name == "keysieve-short") * ceil_div(length, self._chunk)
            for pool, group in zip(pools, groups, strict=True):
                start = self._ends[pool]
                self._ends[pool] += count(tokens + decoded, group)
                self._blocks[name].append(list(range(start, self._ends[pool])))

    def fit(self) -> bool:
        config, first = self._runner.kv_cache_config, self._engines.num_committable_kv_blocks(self._runner)
        return all(end <= (config.pool_num_blocks(pool) if pool else first) for pool, end in self._ends.items())

    def run(self) -> None:
        from vllm.v1.core.sched.output import SchedulerOutput

        computed: dict[str, int] = {}
        *short, (long, length) = self._prompts.items()
        try:
            if short:
                self._step(computed, dict(short))
            for start in range(0, length, self._chunk):
                self._step(computed, {name: 1 for name, _ in short} | {long: min(self._chunk, length - start)})
            self._step(computed, dict.fromkeys(self._prompts, self._decode_rows), with_drafts=True)
        finally:
            last = SchedulerOutput.make_empty()
            last.finished_req_ids = set(computed)
            self._engines._run_step(self._worker.execute_model, None, last)

    def _step(self, computed: dict[str, int], tokens: dict[str, int], with_drafts: bool = False) -> None:
        from vllm.v1.core.sched.output import SchedulerOutput

        step = SchedulerOutput.make_empty()
        step.num_scheduled_tokens, step.total_num_scheduled_tokens = tokens, sum(tokens.values())
        step.num_spec_tokens_to_schedule = self._drafts
        if with_drafts and self._drafts:
            step.scheduled_spec_decode_tokens = {name: [0] * self._drafts for name in tokens}
        running = step.scheduled_cached_reqs
        for name, count in tokens.items():
            if name in computed:
                running.req_ids.append(name)
                running.new_block_ids.append(None)
                running.num_computed_tokens.append(computed[name])
                running.num_output_tokens.append(max(0, computed[name] - self._prompts[name] + 1))
            else:
                step.scheduled_new_reqs.append(self._request(name))
            computed[name] = computed.get(name, 0) + count
        self._engines._run_step(self._worker.execute_model, self._worker.sample_tokens, step)

    def _request(self, name: str) -> Any:
        from vllm import SamplingParams
        from vllm.v1.core.sched.output import NewRequestData

        tokens = random.Random(name).choices(range(self._runner.model_config.get_vocab_size()), k=self._prompts[name])
        return NewRequestData(
            req_id=name,
            prompt_token_ids=tokens,
            prefill_token_ids=tokens,
            mm_features=[],
            sampling_params=SamplingParams(temperature=0, max_tokens=self._runner.max_model_len - len(tokens)),
            pooling_params=None,
            block_ids=tuple(map(list, self._blocks[name])),
            num_computed_tokens=0,
            lora_request=None,
        )

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """For a cache that holds nothing yet, and so is all zeros."""
        runner, growing = self._runner, self._runner.extensible_kv_cache
        with contextlib.ExitStack() as undo, torch.inference_mode():
            undo.enter_context(runner.eplb.suppress())
            undo.enter_context(self._engines._fixed_draft_counts(runner))
            undo.callback(runner.kv_connector.set_disabled, False)
            runner.kv_connector.set_disabled(True)
            if runner.speculator is not None:
                undo.callback(runner.speculator.reset_state)
            if growing is None:
                for storage in {
                    (one := cache.untyped_storage()).data_ptr(): one for cache in runner.kv_caches
                }.values():
                    undo.callback(storage.fill_, 0)
            else:
                undo.callback(growing.commit, growing.num_committed_blocks, shrink=True)  # onto new, zeroed pages
                growing.commit(self._ends[0])
            undo.callback(torch.accelerator.synchronize)
            yield
