"""The commands and their arguments."""

import io
import platform
import sys
from pathlib import Path
from typing import Annotated

import torch
import triton
import typer

import keysieve
from keysieve.cli import dense
from keysieve.cli.common import OnCpu, device_for, one_line_errors, progress_bars
from keysieve.cli.engines import engine_sections
from keysieve.cli.presets import DECODE_STEPS, run_preset
from keysieve.cli.report import plain, print_json, print_text, show
from keysieve.cli.soak import run_soak
from keysieve.cli.targets import check_targets, save_results
from keysieve.cli.trace import run_trace
from keysieve.runtime import checks, compiler
from keysieve.runtime.device import describe
from keysieve.runtime.files import replacing
from keysieve.runtime.gpu import Gpu
from keysieve.testing.outcome import InputError
from keysieve.testing.presets import PRESETS, decode_kernels
from keysieve.testing.trace_file import load_trace

app = typer.Typer(help=keysieve.__doc__, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

DEFAULT_MODEL = "deepseek-v3.2"
DEFAULT_K = 2048
LEAST_ROOM = 256  # the tokens of the largest page


@app.callback()
def _escape_what_the_terminal_lacks() -> None:
    """A file's name may hold any character."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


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
    cpu: OnCpu = False,
) -> None:
    """Run one sparse-attention layer, time its stages and check it against the reference."""
    with one_line_errors():
        if file is None and k is not None:
            raise InputError("--k goes with a FILE; a preset has its own k")
        if file is not None and (model or context or batch):
            raise InputError("--model, --context and --batch size a preset; they do not go with a FILE")
        if (batch or 1) * max(context or 32768, LEAST_ROOM) > checks.MAX_SLOTS // 2:
            raise InputError(
                f"--batch × --context is too large; it takes at most 2**30 tokens, in pages of {LEAST_ROOM}"
            )
        check_targets(file, plot, save)
        device = device_for(cpu)
        trace = None if file is None else load_trace(file, device)
        with progress_bars() as progress:
            if file is not None and trace is not None:
                outcome = run_trace(file.name, trace, k or DEFAULT_K, progress)
            else:
                outcome = run_preset(model or DEFAULT_MODEL, context, batch, device, progress)
        (print_json if as_json else print_text)(outcome, describe(device))
        if plot is not None:
            from keysieve.cli.plot import plot_selection  # matplotlib takes a second to import

            with replacing(plot) as draft:
                plot_selection(outcome.tensors["positions"], outcome.title, draft)
        if save is not None:
            save_results(outcome.tensors, save)
    if not outcome.passed:
        cause = "the result is too far from the reference" if outcome.finite else "a figure is not a finite number"
        typer.echo(f"error: {cause}", err=True)
        raise typer.Exit(1)


@app.command()
def soak(
    seconds: Annotated[int, typer.Option(min=1, help="How long to keep the GPU busy, after compiling.")] = 100,
    streams: Annotated[int, typer.Option(min=1, max=32, help="Streams that run our kernels at once.")] = 12,
) -> None:
    """Run every kernel again and again on a busy GPU, and compare each result's bits with a quiet run's."""
    with one_line_errors("the soak does not fit in the GPU's memory; try fewer --streams"):
        device = device_for(on_cpu=False)
        if device.type != "cuda":
            raise InputError("the soak takes a CUDA GPU, and torch finds none")
        with progress_bars() as progress:
            faults, summary = run_soak(seconds, streams, device, progress)
    typer.echo("\n".join([*faults, summary]))
    raise typer.Exit(int(bool(faults)))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def verify(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="As for `vllm serve`, whose flags may follow.")],
    text: Annotated[Path | None, typer.Option(help="Your own text, in UTF-8.", show_default="Python's manual")] = None,
    lengths: Annotated[
        str | None, typer.Option(help="The prompts' tokens, such as 4096,65536.", show_default="1K to 128K")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Start vLLM with the plugin, run text through it, and compare and time each stage beside the engine's own code."""
    from keysieve.cli import verify as verifying

    with one_line_errors("the comparison does not fit in the GPU's memory; try a lower --gpu-memory-utilization"):
        if model.startswith("-"):
            raise InputError(f"the model must come before the engine's flags, such as {model}")
        verdict = verifying.run_verify(model, context.args, text, lengths)
        device = describe(device_for(on_cpu=False))
    (verifying.print_json if as_json else verifying.print_text)(verdict, device)
    for failure in verdict.failures():
        typer.echo(plain(f"error: {failure}"), err=True)
    raise typer.Exit(int(bool(verdict.failures())))


for command in (dense.retrofit, dense.evaluate, dense.trace):
    app.command()(command)


@app.command()
def info(
    gpu: Annotated[str | None, typer.Option(help="Show the kernels of another architecture, such as sm_80.")] = None,
) -> None:
    """Print versions, the GPU, the kernels that it would get, and the engines with their hook points."""
    with one_line_errors():
        try:
            card = None if gpu is None else Gpu.named(gpu)
        except ValueError as error:
            raise InputError(f"--{error}") from error
        device = device_for(on_cpu=card is not None)
    try:
        nvrtc = compiler.nvrtc_version()
    except (ImportError, RuntimeError, OSError):
        nvrtc = "not found (only a GPU needs it)"
    versions = {"keysieve": keysieve.__version__, "Python": platform.python_version(), "torch": torch.__version__}
    versions |= {"Triton": triton.__version__, "NVRTC": nvrtc}
    show(
        {
            "": versions
            | {"Device": card.describe() if card else describe(device), "Compile cache": str(compiler.cache_folder())},
            f"Kernels for {DEFAULT_MODEL} decode at 128K": decode_kernels(DEFAULT_MODEL, 1 << 17, device, gpu),
        }
        | engine_sections()
    )
