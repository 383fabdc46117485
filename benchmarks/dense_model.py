"""python -m benchmarks.dense_model: Qwen3-8B's shape with random weights, stock and with default indexers."""

import gc
import inspect
import itertools
import json
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import transformers
import typer

from benchmarks.timing import chosen, require_gpu, write_rows
from keysieve.integrations.transformers import add_indexers, disable, enable, load_indexers
from keysieve.testing.outcome import elapsed

QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 1 << 18}
PROMPTS = {4096: 7, 32768: 3, 131072: 1}  # tokens, and how often
DECODES = ((1, 131072), (8, 32768))  # requests, their length
WARM_TOKENS, TIMED_TOKENS, CHUNK_TOKENS = 8, 24, 32768
ROOM = 128  # in a static cache, beyond the prompt. Flex attention takes whole blocks.


class Side(NamedTuple):
    """What is timed, and how. Only ours have a `prefill`. Compiled generation takes a static cache."""

    prompts: bool = True
    tokens: bool = True
    prefill: str | None = None
    attention: str = "sdpa"
    compiled: bool = True


SIDES = {
    "keysieve": Side(prefill=inspect.signature(load_indexers).parameters["prefill"].default),
    "keysieve_sparse_prompt": Side(tokens=False, prefill="sparse"),
    "stock_flex": Side(prompts=False, attention="flex_attention"),
    "stock_eager": Side(compiled=False),
    "stock_compiled": Side(prompts=False),
}


class Clock(transformers.StoppingCriteria):
    """Notes when each step has been queued. `generate` waits for that step, or in newer releases for the one before."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def build(device: str, **sizes: int) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(**sizes), dtype=torch.bfloat16)
    return add_indexers(model.eval())


def _switch(model: torch.nn.Module, side: str) -> None:
    disable(model).set_attn_implementation(SIDES[side].attention)
    if prefill := SIDES[side].prefill:
        enable(model, prefill=prefill)


def _ids(model: torch.nn.Module, requests: int, tokens: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (requests, tokens), device=model.device)


def prompt_ms(model: torch.nn.Module, side: str, tokens: int) -> float:
    """Eager, as `generate` takes a prompt. The median of its runs."""
    _switch(model, side)
    ids = _ids(model, 1, tokens)
    model(ids[:, : min(PROMPTS)], logits_to_keep=1)
    runs = [elapsed(lambda: model(ids, logits_to_keep=1).logits)[1] for _ in range(PROMPTS[tokens])]
    return round(statistics.median(runs) / 1000, 1)


def _fill(model: torch.nn.Module, side: str, ids: torch.Tensor, cache: transformers.Cache) -> None:
    """Stock's speed does not depend on its keys, and with a static cache its mask for the prompt would not fit."""
    config = model.config
    if SIDES[side].prefill:
        for chunk in ids.split(CHUNK_TOKENS // len(ids), 1):
            model(chunk, past_key_values=cache, logits_to_keep=1)
        return
    shape = 2, len(ids), config.num_key_value_heads, ids.shape[1], config.head_dim
    for layer in range(config.num_hidden_layers):
        cache.update(*torch.randn(shape, dtype=model.dtype, device=model.device), layer)


def token_ms(model: torch.nn.Module, side: str, requests: int, tokens: int) -> float:
    """The median time between two steps of `generate`."""
    _switch(model, side)
    ids, clock, compiled = _ids(model, requests, tokens + 1), Clock(), SIDES[side].compiled
    cache = transformers.StaticCache(model.config, tokens + ROOM) if compiled else transformers.DynamicCache()
    _fill(model, side, ids[:, :-1], cache)
    options = {"compile_config": transformers.CompileConfig(fullgraph=bool(SIDES[side].prefill))} if compiled else {}
    options |= {"attention_mask": torch.ones_like(ids), "past_key_values": cache, "stopping_criteria": [clock]}
    model.generate(ids, max_new_tokens=WARM_TOKENS + TIMED_TOKENS, do_sample=False, **options)
    steps = [later - earlier for earlier, later in itertools.pairwise(clock.times[WARM_TOKENS:])]
    return round(1000 * statistics.median(steps), 2)


def measure(model: torch.nn.Module, sides: list[str]) -> Iterator[tuple[str, str, float | None]]:
    """A shape, a side and its milliseconds, or None if it does not fit."""
    for tokens in PROMPTS:
        for side in (one for one in sides if SIDES[one].prompts):
            yield f"prompt of {tokens}", side, prompt_ms(model, side, tokens)
    for side, (requests, tokens) in itertools.product([one for one in sides if SIDES[one].tokens], DECODES):
        torch.compiler.reset()
        gc.collect()
        try:
            milliseconds = token_ms(model, side, requests, tokens)
        except torch.OutOfMemoryError:
            milliseconds = None
        yield f"token at {requests}x{tokens}", side, milliseconds


def main(
    sides: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(SIDES)}. By default, all.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the rows here.")] = None,
) -> None:
    """Print the milliseconds of each prompt, and of a token of generation."""
    sides = chosen("side", sides, SIDES)
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    require_gpu()
    torch.set_grad_enabled(False)
    rows: dict[str, dict] = {}
    for shape, side, milliseconds in measure(build("cuda", **QWEN3_8B), sides):
        print(shape, side, json.dumps(milliseconds), flush=True)
        rows.setdefault(shape, {"suite": "dense-model", "shape": shape})[side] = milliseconds
        if json_file is not None:
            write_rows(json_file, list(rows.values()))


if __name__ == "__main__":
    typer.run(main)
