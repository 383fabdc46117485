"""What the commands share: their device, their progress and their errors."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress

import keysieve
from keysieve.cli.report import plain
from keysieve.runtime.device import describe
from keysieve.testing.outcome import InputError

OnCpu = Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is a GPU.")]
_LAYER_TOO_LARGE = "this layer does not fit in the device's memory; try fewer tokens or requests"


@contextlib.contextmanager
def one_line_errors(out_of_memory: str = _LAYER_TOO_LARGE) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, keysieve.Unsupported) as error:
        typer.echo(plain(f"error: {error}"), err=True)
        raise typer.Exit(2) from error
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        typer.echo(f"error: {out_of_memory}", err=True)
        raise typer.Exit(2) from error


def progress_bars() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def device_for(on_cpu: bool) -> torch.device:
    if on_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    try:
        describe(device)
    except keysieve.Unsupported as error:
        raise InputError(f"{error}; `keysieve run --cpu` runs the reference") from error
    return device
