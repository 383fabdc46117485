"""Arguments and printing."""

import contextlib
import json
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import triton
import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from safetensors.torch import save as to_safetensors

import keysieve
from keysieve.cli.presets import DECODE_STEPS, run_preset
from keysieve.cli.trace import run_trace
from keysieve.runtime import checks, compiler
from keysieve.runtime.device import describe
from keysieve.testing.outcome import LIMITS, InputError, Outcome
from keysieve.testing.presets import PRESETS, decode_kernels
from keysieve.testing.trace_file import load_trace

app = typer.Typer(help=keysieve.__doc__, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

DEFAULT_MODEL = "deepseek-v3.2"
DEFAULT_K = 2048
RESULTS_FORMAT = {"format": "keysieve-results", "version": "1"}
_PICTURES = (".png", ".svg", ".pdf", ".jpg")
_LABELS = {
    "wrong_selections": "wrongly selected keys",
    "score_error": "relative error of scores",
    "attention_error": "relative error of attention",
    "mass_kept": "attention mass kept",
    "dense_error": "error against dense attention",
}


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from error
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        typer.echo("error: this layer does not fit in the device's memory; try fewer tokens or requests", err=True)
        raise typer.Exit(2) from error


def _device(on_cpu: bool) -> torch.device:
    if on_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    try:
        describe(device)
    except keysieve.Unsupported as error:
        raise InputError(f"{error}; `keysieve run --cpu` runs the reference") from error
    return device


def _check_targets(source: Path | None, plot: Path | None, save: Path | None) -> None:
    if plot is not None and plot.suffix.lower() not in _PICTURES:
        raise InputError(f"--plot is {plot}; it takes a name that ends in {', '.join(_PICTURES)}")
    for flag, target, other in (("--plot", plot, save), ("--save", save, plot)):
        if target is None:
            continue
        if target.is_dir() or not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
            raise InputError(f"{flag} is {target}; it takes a file in a folder that exists and can be written")
        if source is not None and source.exists() and target.exists() and target.samefile(source):
            raise InputError(f"{flag} is {target}, the input file; it takes another name")
        if other is not None and target.resolve() == other.resolve():
            raise InputError(f"--plot and --save are both {target}; they take different names")


def _show(sections: dict[str, dict[str, str]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for heading, lines in sections.items():
        if lines and heading:
            table.add_row()
            table.add_row(heading, style="bold")
        for name, value in lines.items():
            table.add_row(f"  {name}" if heading else name, value)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def _duration(microseconds: float) -> str:
    return f"{microseconds:,.0f} µs" if microseconds < 10_000 else f"{microseconds / 1000:,.0f} ms"


def _report(outcome: Outcome, device: torch.device, as_json: bool) -> None:
    if as_json:
        errors = {name: error if math.isfinite(error) else None for name, error in outcome.errors.items()}
        facts = {"layer": outcome.title, "device": describe(device), "kernels": outcome.kernels}
        figures = {"microseconds": outcome.microseconds, **errors, **outcome.figures, "passed": outcome.passed}
        typer.echo(json.dumps(facts | figures, indent=2))
        return
    typer.echo(f"{outcome.title}\nDevice: {describe(device)}")
    errors_shown = {_LABELS[name]: f"{outcome.errors[name]:.2g} (limit {limit:.2g})" for name, limit in LIMITS.items()}
    _show(
        {
            "Kernels": outcome.kernels,
            "Time": {stage: _duration(time) for stage, time in outcome.microseconds.items()},
            "Against the fp64 reference": errors_shown,
            "Against dense attention": {_LABELS[name]: f"{value:.3f}" for name, value in outcome.figures.items()},
        }
    )


@app.command()
def run(
    file: Annotated[
        Path | None, typer.Argument(help="Your own layer, as .safetensors. Without it, a preset runs.")
    ] = None,
    k: Annotated[
        int | None, typer.Option(min=1, max=checks.MAX_K, help="Keys to select from FILE.", show_default=str(DEFAULT_K))
    ] = None,
    model: Annotated[
        str | None, typer.Option(help=f"The preset: {', '.join(PRESETS)}.", show_default=DEFAULT_MODEL)
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(min=DECODE_STEPS + 1, max=checks.MAX_KEYS, help="Tokens in each request of the preset."),
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Requests in the preset.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw which keys each query chose, as a picture.")] = None,
    save: Annotated[Path | None, typer.Option(help="Write positions, out and lse, as .safetensors.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is a GPU.")] = False,
) -> None:
    """Run one sparse-attention layer, time its stages and check it against the reference."""
    with _one_line_errors():
        if file is None and k is not None:
            raise InputError("--k goes with a FILE; a preset has its own k")
        if file is not None and (model or context or batch):
            raise InputError("--model, --context and --batch size a preset; they do not go with a FILE")
        if (batch or 1) * (context or 32768) > checks.MAX_SLOTS // 2:
            raise InputError("--batch × --context is too large; it takes at most 2**30 tokens")
        _check_targets(file, plot, save)
        device, console = _device(cpu), Console(stderr=True)
        trace = None if file is None else load_trace(file, device)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            if file is not None and trace is not None:
                outcome = run_trace(file.name, trace, k or DEFAULT_K, progress)
            else:
                outcome = run_preset(model or DEFAULT_MODEL, context, batch, device, progress)
        _report(outcome, device, as_json)
        if plot is not None:
            from keysieve.cli.plot import plot_selection  # matplotlib takes a second to import

            plot_selection(outcome.tensors["positions"], outcome.title, plot)
        if save is not None:
            tensors = {name: tensor.cpu().contiguous() for name, tensor in outcome.tensors.items()}
            save.write_bytes(to_safetensors(tensors, RESULTS_FORMAT))
    if not outcome.passed:
        typer.echo("error: the result is too far from the reference", err=True)
        raise typer.Exit(1)


@app.command()
def info() -> None:
    """Print versions, the GPU and the kernels that it would get."""
    with _one_line_errors():
        device = _device(on_cpu=False)
    try:
        nvrtc = compiler.nvrtc_version()
    except (ImportError, RuntimeError, OSError):
        nvrtc = "not found (only a GPU needs it)"
    versions = {"keysieve": keysieve.__version__, "Python": platform.python_version(), "torch": torch.__version__}
    versions |= {"Triton": triton.__version__, "NVRTC": nvrtc}
    _show(
        {
            "": versions | {"Device": describe(device), "Compile cache": str(compiler.cache_folder())},
            f"Kernels for {DEFAULT_MODEL} decode at 128K": decode_kernels(DEFAULT_MODEL, 1 << 17, device),
        }
    )
