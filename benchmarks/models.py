"""python -m benchmarks.models [FAMILY...]: transformers' models at their real widths, stock and on keysieve."""

import contextlib
import copy
import gc
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer

from benchmarks.timing import chosen, require_gpu, without_default_device, write_rows
from keysieve import Unsupported
from keysieve.integrations.transformers import disable, enable
from keysieve.testing.outcome import elapsed, relative_error

# Only the depth, the MLPs and the vocabulary differ from the configuration classes' defaults.
SMALL = {"vocab_size": 1024, "bos_token_id": None, "eos_token_id": None, "num_hidden_layers": 2}
FAMILIES = {
    "deepseek_v32": {"intermediate_size": 256},
    "glm_moe_dsa": {"intermediate_size": 256},
    "deepseek_v4": {"num_hidden_layers": 3, "moe_intermediate_size": 128, "mlp_layer_types": ["moe"] * 3}
    | {"n_routed_experts": 2, "num_experts_per_tok": 2}
    | {"layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]},
    "minimax_m3_vl_text": {"dense_intermediate_size": 256, "mlp_layer_types": ["dense"] * 2}
    | {"sparse_attention_config": {"sparse_attention_freq": [1, 1]}},
    "hy_v4": {"intermediate_size": 256, "mlp_layer_types": ["dense"] * 2, "pad_token_id": None},
    "axk2": {"intermediate_size": 256, "mlp_layer_types": ["dense"] * 2},
    "glm5_next_text": {"intermediate_size": 256, "mlp_layer_types": ["dense"] * 2, "pad_token_id": None}
    | {"layer_types": ["full_attention"] * 2, "index_kpool": 4},
    # Its class has no defaults for the indexer.
    "qwen4_exp_text": {"layer_types": ["full_attention"] * 2, "num_experts": 2, "num_experts_per_tok": 2}
    | {"num_attention_heads": 24, "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25}}
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4},
}
VISION = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "depth": 1}
VISION |= {"num_heads": 2, "out_hidden_size": 64, "projection_intermediate_size": 16}
STEP, LONG, NEW_TOKENS = 1024, 131072, 8
STOCK_LIMITS = {"qwen4_exp_text": 4096}  # its indexer is a Python loop over the rows, so time runs out before memory
COMPILED_PROMPT, TIMED_TOKENS = 4096, 256


def with_vision(model_type: str, text: transformers.PreTrainedConfig) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(VISION), projector_hidden_size=16
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def with_head(config: transformers.PreTrainedConfig) -> torch.nn.Module:
    if config.model_type == "glm5_next_text":  # only its vision model has one
        return with_vision("glm5_next", config)
    return transformers.AutoModelForCausalLM.from_config(config)


def build(family: str) -> torch.nn.Module:
    torch.manual_seed(0)
    return with_head(transformers.AutoConfig.for_model(family, **copy.deepcopy(SMALL | FAMILIES[family]))).eval()


def prompt(tokens: int) -> torch.Tensor:
    return torch.randint(SMALL["vocab_size"], (1, tokens))


def in_bf16(model: torch.nn.Module) -> torch.nn.Module:
    """A copy that keeps RoPE's frequencies in fp32. `model.bfloat16()` rounds them, which swamps any other error."""
    narrow = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.bfloat16)
    narrow.load_state_dict(model.state_dict())
    return narrow.eval()


def errors(model: torch.nn.Module, tokens: int) -> dict[str, float]:
    """Of the logits in bf16, against those of the fp32 stock `model`."""
    ids, narrow = prompt(tokens), in_bf16(model)
    wanted = model(ids).logits
    stock = relative_error(narrow(ids).logits, wanted)
    return {"stock_error": stock, "keysieve_error": relative_error(enable(narrow)(ids).logits, wanted)}


@torch.enable_grad()
def _step(model: torch.nn.Module, ids: torch.Tensor) -> None:
    model(ids, labels=ids, use_cache=False).loss.backward()


def prefill(model: torch.nn.Module, tokens: int) -> dict[str, float] | None:
    """The time and the peak memory, weights included; None if it does not fit. A first call includes compiling.

    For a model in training mode, they are those of a forward and a backward pass.
    """
    ids = prompt(tokens)
    model.zero_grad()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    try:
        microseconds = elapsed(lambda: _step(model, ids) if model.training else model(ids, logits_to_keep=1))[1]
    except torch.OutOfMemoryError:
        return None
    return {"ms": round(microseconds / 1000, 1), "gib": round(torch.cuda.max_memory_allocated() / 2**30, 2)}


def warm_prefill(model: torch.nn.Module, tokens: int) -> dict[str, float] | None:
    return prefill(model, tokens) and prefill(model, tokens)


def longest(model: torch.nn.Module, limit: int) -> int:
    """The longest prompt up to `limit` that fits, to within STEP tokens or an eighth."""
    fits, fails = 0, None
    while fits < limit and (fails is None or fails - fits > max(STEP, fits // 8)):
        tokens = min(max(2 * fits, STEP), limit) if fails is None else (fits + fails) // 2
        fits, fails = (tokens, fails) if prefill(model, tokens) else (fits, tokens)
    return fits


def token_ms(model: torch.nn.Module, tokens: int) -> float:
    """A token of generation under torch.compile with a static cache, after a prompt of `tokens`."""
    ids, cache = prompt(tokens), transformers.StaticCache(model.config, tokens + 2 * TIMED_TOKENS)

    def run(count: int) -> float:
        cache.reset()
        options = {"past_key_values": cache, "compile_config": transformers.CompileConfig(fullgraph=True)}
        return elapsed(lambda: model.generate(ids, max_new_tokens=count, **options))[1]

    torch.compiler.reset()
    with without_default_device():
        run(TIMED_TOKENS)
        return round((run(2 * TIMED_TOKENS) - run(TIMED_TOKENS)) / TIMED_TOKENS / 1000, 3)


def measure(family: str, limit: int) -> Iterator[dict]:
    model = build(family)
    yield errors(model, 6144)
    model = in_bf16(model)
    for side, switch in (("keysieve", enable), ("stock", disable)):
        try:
            yield {f"{side}_token_ms": token_ms(switch(model), COMPILED_PROMPT)}
        except (torch._dynamo.exc.TorchDynamoException, KeyError) as error:  # the last, where there is no static cache
            yield {f"{side}_token_ms": None, f"{side}_does_not_compile": repr(error)[:200]}
    stock_limit = min(limit, STOCK_LIMITS.get(family, limit))
    tokens = longest(model, stock_limit)
    yield {
        "stock_limit": stock_limit,
        "stock_longest": tokens,
        "stock": warm_prefill(model, tokens),
        "keysieve": warm_prefill(enable(model), tokens),
    }
    yield {"generated": model.generate(prompt(LONG), max_new_tokens=NEW_TOKENS).shape[1] - LONG}
    yield {"keysieve_long": prefill(model, LONG)}
    yield {"keysieve_longest": limit if prefill(model, limit) else longest(model, limit), "limit": limit}


def measure_training(family: str, limit: int) -> Iterator[dict]:
    """With gradient checkpointing."""
    model = in_bf16(build(family)).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    limit = min(limit, STOCK_LIMITS.get(family, limit))
    tokens = longest(model, limit)
    yield {
        "stock_limit": limit,
        "stock_longest": tokens,
        "stock": warm_prefill(model, tokens),
        "keysieve": warm_prefill(enable(model), tokens),
    }
    yield {"keysieve_long": warm_prefill(model, LONG // 2)}
    with contextlib.suppress(Unsupported):  # the pooled models have none
        prefill(enable(model, indexer_loss="sparse"), tokens)
        yield {"keysieve_long_with_indexer_loss": prefill(model, LONG // 2)}


def main(
    families: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(FAMILIES)}.")] = None,
    limit: Annotated[int, typer.Option(min=STEP, help="The longest context to try.")] = 4 * LONG,
    train: Annotated[bool, typer.Option(help="Measure a training step instead.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the rows here.")] = None,
) -> None:
    """Print each family's errors, longest contexts, times and memory."""
    families = chosen("family", families, FAMILIES)
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # or fragments would end the search early
    require_gpu()
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    rows = []
    for family in families:
        rows.append({"suite": "models-training" if train else "models", "shape": family})
        for figures in (measure_training if train else measure)(family, limit):
            print(family, json.dumps(figures), flush=True)
            rows[-1] |= figures
            if json_file is not None:
                write_rows(json_file, rows)


if __name__ == "__main__":
    typer.run(main)
