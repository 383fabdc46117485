"""python -m benchmarks [SUITE...] [--json FILE] [--trace FILE]"""

from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import (
    adapters,
    attention,
    blocks,
    eager,
    gqa,
    indexer,
    layer,
    portable,
    presets,
    queries,
    topk,
    topk_inputs,
    training,
)
from benchmarks.timing import Case, chosen, require_gpu, write_rows

SUITES = {
    "eager": lambda _: eager.cases(),
    "adapters-eager": lambda _: adapters.eager_cases(),
    "queries": lambda _: queries.cases(),
    "topk": lambda _: topk.cases(),
    "topk-inputs": topk_inputs.input_cases,
    "topk-lengths": lambda _: topk_inputs.length_cases(),
    "topk-hints": topk_inputs.hint_cases,
    # Last, since the short kernels above measure slower just after these long ones.
    "gqa": lambda _: gqa.cases(),
    "gqa-fp8": lambda _: gqa.fp8_cases(),
    "gqa-tokens": lambda _: gqa.token_cases(),
    "blocks": lambda _: blocks.cases(),
    "blocks-fp8": lambda _: blocks.fp8_cases(),
    "attention-padding": lambda _: attention.padding_cases(),
    "attention": lambda _: attention.cases(),
    "attention-fp8": lambda _: attention.packed_prefill_cases(),
    "attention-wide-fp8": lambda _: attention.wide_fp8_cases(),
    "attention-overlap": lambda _: attention.overlapping_cases(),
    "attention-v4": lambda _: attention.v4_prefill_cases(),
    "layer": lambda _: layer.cases(),
    "models": lambda _: presets.cases(),
    "indexer-capacity": lambda _: indexer.capacity_cases(),
    "indexer": lambda _: indexer.cases(),
    "indexer-bf16": lambda _: indexer.bf16_cases(),
    "indexer-trace": indexer.trace_cases,
    "indexer-gating": indexer.gating_cases,
    "indexer-pruning": indexer.pruning_cases,
    "indexer-layer": indexer.own_heads_cases,
    "indexer-prompts": indexer.prompt_cases,
    "portable": lambda _: portable.cases(),
    "training": lambda _: training.cases(),
    "warm-up-loss": lambda _: training.warm_up_cases(),
    "adapters": lambda _: adapters.cases(),
    "adapters-memory": lambda _: adapters.memory_cases(),
}


def measure(case: Case) -> dict:
    case.check()
    row = {"shape": case.shape, "keysieve": case.timer(case.calls)}
    if case.floor is not None:
        row["floor"] = round(case.floor, 1)
    for name, make_calls in case.others.items():
        try:
            row[name] = case.timer(make_calls())
        except ImportError:
            continue  # this peer is not installed
    return row


def main(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(SUITES)}. By default, all.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the rows here.")] = None,
    trace: Annotated[Path | None, typer.Option(exists=True, help="A layer's tensors, for real score rows.")] = None,
) -> None:
    """Check each result, then time it in microseconds beside the floor and any peer that imports."""
    suites = chosen("suite", suites, SUITES)
    require_gpu()
    torch.set_default_device("cuda")
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    rows = []
    for suite in suites:
        torch.manual_seed(0)
        for case in SUITES[suite](trace):
            rows.append({"suite": suite, **measure(case)})
            print(
                *(value if isinstance(value, str) else f"{key}={value}" for key, value in rows[-1].items()),
                sep="  ",
                flush=True,
            )
            if json_file is not None:  # after every row, so that an interrupted run keeps what it measured
                write_rows(json_file, rows)


if __name__ == "__main__":
    typer.run(main)
