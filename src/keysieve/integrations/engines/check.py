"""The check at start-up: each stage beside the engine's own code, on the loaded model, before any graph is captured."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from keysieve.errors import Unsupported
from keysieve.integrations.engines.agreement import Agreement
from keysieve.integrations.engines.plugin import NotServed, Plugin
from keysieve.integrations.engines.ranks import Ranks
from keysieve.integrations.engines.settings import STAGES
from keysieve.integrations.engines.trial import Trial

ELASTIC = "workers that join an elastic group later could not take it"
SHORT_PROMPT = 37  # tokens: within any k, and no multiple of a tile

_TOP_K = ("topk", "served", "")
_MOST_BEYOND = 2048  # tokens past those that a row selects whole


class Steps(Protocol):
    """An engine's made-up steps: prompts, of which the longest has a given length, and then decode."""

    def fit(self) -> bool: ...
    def run(self) -> None: ...
    def leaving_no_trace(self) -> contextlib.AbstractContextManager[None]: ...


def span_of(config: Any) -> int:
    """The tokens within which a row still selects every key, from a model's text configuration."""
    if config.model_type.startswith("minimax_m3"):
        if hasattr(config, "index_topk_blocks"):
            return int(config.index_topk_blocks * config.index_block_size)
        return int(math.prod(config.sparse_attention_config[f"sparse_{one}"] for one in ("topk_blocks", "block_size")))
    if config.model_type.startswith("qwen4_exp"):
        return int(config.indexer_budget)
    if config.model_type.startswith("deepseek_v41"):  # beyond the candidates too, where a layer nominates some
        ratios, source = config.compress_ratios, getattr(config, "candidate_source_layer_id", -1)
        nominated = (
            config.candidate_topk_blocks * config.candidate_block_size * ratios[source]
            if 0 <= source < len(ratios)
            else 0
        )
        return int(max(config.index_topk * max(ratios), nominated))
    if not getattr(config, "index_topk", None):
        raise Unsupported("this model has no indexer that keysieve knows")
    return int(config.index_topk) * (4 if config.model_type.startswith("deepseek_v4") else 1)


def _length(span: int, most: int, steps_of: Callable[[int], Steps]) -> int:
    for beyond in (min(span, _MOST_BEYOND), span // 8):
        if steps_of(length := min(span + beyond, most)).fit():
            return length
    raise Unsupported(f"the KV cache does not hold its {length} tokens")


def _found(plugin: Plugin, steps: Steps, trial: Trial) -> dict[str, Agreement]:
    """On this rank."""
    plugin.trial = trial
    try:
        steps.run()
    finally:
        plugin.trial = None
    return trial.found


def _compare(plugin: Plugin, ranks: Ranks, steps: Steps) -> int:
    """Returns the rows that were compared. Every rank takes the same steps, whatever it finds."""
    found = _found(plugin, steps, Trial(STAGES))
    for stage, one in sorted(found.items()):
        if one.fault:
            plugin.give_up(stage, f"it disagrees with {plugin.judge_of(stage)}: {one.fault}")
    ranks.step_back_together(plugin)
    rows = ranks.gather({stage: one.rows for stage, one in found.items()})
    for stage, reason in plugin.handed_back.items():
        if plugin.is_on(stage) and not any(rank.get(stage) for rank in rows):
            plugin.given_up[stage] = reason
    # So far the engine selected after we did, and would have made up for a side effect that we lack.
    proven = {stage for stage in plugin.handed_back if plugin.is_on(stage)}
    selects = "indexer" if "indexer" in proven else "topk"
    nested = plugin.calls.pop(_TOP_K, 0) if selects == "indexer" else 0  # it may have run only inside the engine's
    both = {selects, "attention"} <= proven and not plugin.alone
    if both and (fault := _found(plugin, steps, Trial(["attention"]))["attention"].fault):
        plugin.give_up(selects, f"attention disagrees with the engine's after our selection: {fault}")
    ranks.step_back_together(plugin)
    if nested and not plugin.is_on("indexer"):
        plugin.calls[_TOP_K] += nested
    return sum(one.rows for one in found.values())


@contextlib.contextmanager
def or_stepping_back(plugin: Plugin) -> Iterator[None]:
    """Around what the check is made of, since a new release may have changed any of it."""
    try:
        yield
    except (NotServed, torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # these may be one rank's alone, and the others would wait for it
    except Unsupported as refusal:
        plugin.give_up_all(f"the start-up check cannot run: {refusal}", faulty=False)
    except Exception as error:
        plugin.give_up_all(f"the start-up check cannot run: {type(error).__name__}: {error}")


def check(plugin: Plugin, ranks: Ranks, config: Any, most_tokens: int, steps_of: Callable[[int], Steps]) -> None:
    """Leaves on only the stages that agree on every rank. A prompt may have `most_tokens`."""
    began, length = time.perf_counter(), 0
    ranks.step_back_together(plugin)
    if ranks.without_the_plugin():
        return
    if any(map(plugin.is_on, plugin.handed_back)):
        with or_stepping_back(plugin):
            length = _length(span_of(config), most_tokens, steps_of)
    if length := min(ranks.gather(length)):
        with or_stepping_back(plugin), (steps := steps_of(length)).leaving_no_trace():
            rows = _compare(plugin, ranks, steps)
            found = rows, plugin.judge_of("attention"), length, time.perf_counter() - began
            plugin.log.info("keysieve compared %d rows with %s's, to %d tokens, in %.1f s", *found)
    ranks.step_back_together(plugin)
