"""The commands for dense models, and their arguments. They import transformers only when they run."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keysieve.cli.common import OnCpu, device_for, one_line_errors, progress_bars
from keysieve.cli.targets import check_targets, check_trace_target
from keysieve.runtime import checks
from keysieve.runtime.files import replacing
from keysieve.testing.outcome import InputError

if TYPE_CHECKING:
    from keysieve.cli.retrofit import Inputs

Model = Annotated[str, typer.Argument(help="A dense model's folder, or its name on the hub.")]
Folder = Annotated[Path, typer.Argument(help="Its indexers, from `keysieve retrofit`.")]
Texts = Annotated[
    list[str], typer.Option(help="A UTF-8, JSON Lines or Parquet file, a folder, or a hub data set. It may repeat.")
]
Column = Annotated[str, typer.Option(help="The text's, in tables.")]
Context = Annotated[int | None, typer.Option(min=1, help="The tokens of a window.", show_default="8 k")]


@contextlib.contextmanager
def _inputs(model: str, text: list[str], column: str, context: int | None, cpu: bool) -> Iterator["Inputs"]:
    try:
        retrofitting = importlib.import_module("keysieve.cli.retrofit")
    except ImportError as error:
        raise InputError(f"this command takes keysieve's extra `retrofit`: {error}") from error
    with progress_bars() as progress:
        yield retrofitting.Inputs(model, text, column, context, device_for(cpu), progress)


def _errors() -> contextlib.AbstractContextManager[None]:
    return one_line_errors("the model and a window do not fit in the device's memory; try a shorter --context")


def retrofit(
    model: Model,
    text: Texts,
    out: Annotated[Path, typer.Option(help="A folder for the indexers. The same command resumes there.")],
    k: Annotated[int, typer.Option(min=8, max=checks.MAX_K, help="The keys that a token attends to.")] = 2048,
    tokens: Annotated[int, typer.Option(min=0, help="To train on. A shorter text is repeated.")] = 2_000_000,
    context: Context = None,
    heads: Annotated[
        int | None, typer.Option(min=1, max=64, help="Of each indexer.", show_default="attention's, up to 16")
    ] = None,
    column: Column = "text",
    cpu: OnCpu = False,
) -> None:
    """Train indexers for a dense model, whose own weights stay as they are, and report on held-out text."""
    with _errors(), _inputs(model, text, column, context, cpu) as inputs:
        from keysieve.cli import quality
        from keysieve.cli.retrofit import run_retrofit

        report = run_retrofit(inputs, out, k, tokens, heads)
    if report is not None:
        quality.print_text(model, report)


def evaluate(
    model: Model,
    folder: Folder,
    text: Texts,
    context: Context = None,
    windows: Annotated[int, typer.Option(min=1, help="The most to take, evenly through the text.")] = 8,
    column: Column = "text",
    plot: Annotated[Path | None, typer.Option(help="Draw the figures, as a picture.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    cpu: OnCpu = False,
) -> None:
    """Set a model's indexers beside dense attention, the best possible keys, and a window with sinks."""
    with _errors():
        check_targets(None, plot, None)
        with _inputs(model, text, column, context, cpu) as inputs:
            from keysieve.cli import quality
            from keysieve.cli.retrofit import run_evaluate

            report = run_evaluate(inputs, folder, windows)
        (quality.print_json if as_json else quality.print_text)(model, report)
        if plot is not None:
            with replacing(plot) as draft:
                quality.plot(model, report, draft)


def trace(
    model: Model,
    folder: Folder,
    text: Texts,
    layer: Annotated[int, typer.Option(min=0, help="Counted from 0.")],
    out: Annotated[Path, typer.Option(help="The trace file, as .safetensors.")],
    context: Context = None,
    queries: Annotated[int, typer.Option(min=1, help="The last tokens, whose queries are kept.")] = 256,
    column: Column = "text",
    cpu: OnCpu = False,
) -> None:
    """Write one layer's tensors for the start of a text, for `keysieve run` and the benchmarks."""
    with _errors():
        check_trace_target(out)
        with _inputs(model, text, column, context, cpu) as inputs:
            from keysieve.cli.retrofit import run_trace

            keys = run_trace(inputs, folder, layer, queries, out)
    typer.echo(f"{out}: layer {layer}, {queries:,} queries over {keys:,} keys")
