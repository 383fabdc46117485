"""One engine with a user's own flags, in which every call of ours also runs the engine's way, on real text."""

import asyncio
import collections
import itertools
import os
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keysieve.integrations.engines.agreement import Agreement
from keysieve.integrations.engines.vllm.metrics import ON_EVERY_NODE, ask_workers, is_everywhere
from keysieve.integrations.engines.vllm.worker import COMPARE, PHASES, REPORT, totals
from keysieve.testing.outcome import InputError

LENGTHS = (1024, 8192, 32768, 131072)
NEW_TOKENS = 8
MOST_CHARACTERS_OF_A_TOKEN = 16  # on average, in any text


class Measured(NamedTuple):
    """One stage's calls for one prompt, on all ranks."""

    tokens: int
    phase: str
    stage: str
    found: Agreement


class Verdict(NamedTuple):
    """`faults` says why each stage that failed at start-up did."""

    engine: str
    workers: int
    served: list[str]
    not_served: dict[str, str]
    faults: dict[str, str]
    handed_back: list[tuple[str, str, int]]  # the stage, the reason and how many calls
    measured: list[Measured]

    def failures(self) -> list[str]:
        failures = [f"{stage} stepped back at start-up: {why}" for stage, why in self.faults.items()]
        for tokens, phase, stage, found in self.measured:
            if found.fault:
                failures.append(f"{stage} disagrees in {phase} at {tokens:,} tokens: {found.fault}")
        compared = any(one.found.rows for one in self.measured)
        return failures or ([] if compared else ["keysieve serves nothing in this set-up"])


def _config(model: str, flags: Sequence[str]) -> Any:
    """The flags are those of `vllm serve`, so that a server's command can be pasted."""
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="keysieve verify", usage="keysieve verify MODEL [the flags of `vllm serve`]")
    parsed = make_arg_parser(parser).parse_args([model, *flags])
    parsed.model = parsed.model_tag
    try:
        return AsyncEngineArgs.from_cli_args(parsed).create_engine_config()
    except ValueError as error:
        raise InputError(f"vLLM refuses this model or these flags: {error}") from error


def _tokens(engine: Any, text: str, most: int) -> list[int]:
    """An engine without a tokenizer gets the text's bytes."""
    text = text[: most * MOST_CHARACTERS_OF_A_TOKEN]
    if engine.model_config.skip_tokenizer_init:
        return [byte % engine.model_config.get_vocab_size() for byte in text.encode()]
    return list(engine.get_tokenizer().encode(text))


async def _measure(engine: Any, prompt: list[int]) -> list[Measured]:
    from vllm import SamplingParams

    await ask_workers(engine, COMPARE, True, True)
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)
    name = uuid.uuid4().hex  # as its salt, it also keeps the prompt out of any prefix cache
    async for _ in engine.generate({"prompt_token_ids": prompt, "cache_salt": name}, sampling, name):
        pass
    answers = await ask_workers(engine, COMPARE, False)
    return [Measured(len(prompt), phase, *one) for phase in PHASES for one in sorted(totals(answers, [phase]).items())]


async def _verify(config: Any, text: str, lengths: Sequence[int] | None, progress: Callable[[str], None]) -> Verdict:
    import vllm
    from vllm.v1.engine.async_llm import AsyncLLM

    if lengths and max(lengths) > (most := config.model_config.max_model_len - NEW_TOKENS):
        raise InputError(f"--lengths has {max(lengths)}; this engine takes prompts of at most {most} tokens")
    try:
        engine = AsyncLLM.from_vllm_config(config, disable_log_stats=True)
    except RuntimeError as error:
        raise InputError(f"vLLM did not start: {error}") from error
    try:
        if not await is_everywhere(engine):
            raise InputError(f"the plugin did not load in every worker: {ON_EVERY_NODE}, and see to VLLM_PLUGINS")
        most = engine.model_config.max_model_len - NEW_TOKENS  # which may have shrunk as the engine started
        lengths = sorted({min(one, most) for one in lengths or LENGTHS})
        tokens, measured = _tokens(engine, text, max(lengths)), []
        for number, length in enumerate(lengths, 1):
            progress(f"prompt {number} of {len(lengths)}: {length:,} tokens")
            measured += await _measure(engine, list(itertools.islice(itertools.cycle(tokens), length)))
        reports = await ask_workers(engine, REPORT)
    finally:
        engine.shutdown()
    handed_back: collections.Counter[tuple[str, str]] = collections.Counter()
    for stage, outcome, reason, count in (call for report in reports for call in report["calls"]):
        handed_back[stage, reason] += count * (outcome != "served")
    served = sorted({stage for report in reports for stage in report["served"]})
    return Verdict(
        f"vllm {vllm.__version__}",
        len(reports),
        served,
        {stage: why for report in reports for stage, why in report["not_served"].items() if stage not in served},
        {stage: why for report in reversed(reports) for stage, why in report["faults"].items()},
        [(*key, count) for key, count in sorted(handed_back.items()) if count],
        measured,
    )


def verify(
    model: str, flags: Sequence[str], text: str, lengths: Sequence[int] | None, progress: Callable[[str], None]
) -> Verdict:
    """With the stages that KEYSIEVE_PLUGIN names, or else all. A text that is too short is repeated."""
    os.environ["KEYSIEVE_PLUGIN"] = os.environ.get("KEYSIEVE_PLUGIN", "").strip() or "all"
    os.environ["KEYSIEVE_STRICT"] = "0"  # so that a stage which steps back is reported with the others
    return asyncio.run(_verify(_config(model, flags), text, lengths, progress))
