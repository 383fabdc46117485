"""The files that the commands write. They replace only their own results and pictures, and only once they are whole."""

import os
import tempfile
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from keysieve.runtime.files import replacing
from keysieve.testing.outcome import InputError

RESULTS_FORMAT = {"format": "keysieve-results", "version": "1"}
TRACE_FORMAT = "keysieve-trace"
_PICTURES = (".png", ".svg", ".pdf", ".jpg")


def _format_of(path: Path) -> str | None:
    """None unless it is a safetensors file."""
    try:
        with safe_open(path, framework="pt") as file:
            return str((file.metadata() or {}).get("format"))
    except SafetensorError:
        return None


def _check_writable(flag: str, target: Path) -> None:
    try:
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise PermissionError
        tempfile.TemporaryDirectory(dir=target.resolve().parent).cleanup()
    except OSError:
        raise InputError(f"{flag} is {target}; it takes a file in a folder that exists and can be written") from None


def _check_replaceable(flag: str, target: Path, format: str | None) -> None:
    if target.stat().st_size and _format_of(target) != format:
        raise InputError(f"{flag} is {target}, which holds other data; it takes a new name, or its earlier output")


def check_targets(source: Path | None, plot: Path | None, results: Path | None) -> None:
    if plot is not None and plot.suffix.lower() not in _PICTURES:
        raise InputError(f"--plot is {plot}; it takes a name that ends in {', '.join(_PICTURES)}")
    if plot is not None and results is not None and plot.resolve() == results.resolve():
        raise InputError(f"--plot and --save are both {plot}; they take different names")
    for flag, target, replaceable in (("--plot", plot, None), ("--save", results, RESULTS_FORMAT["format"])):
        if target is None:
            continue
        _check_writable(flag, target)
        if not target.exists():
            continue
        if source is not None and source.exists() and target.samefile(source):
            raise InputError(f"{flag} is {target}, the input file; it takes another name")
        _check_replaceable(flag, target, replaceable)


def check_trace_target(target: Path) -> None:
    _check_writable("--out", target)
    if target.exists():
        _check_replaceable("--out", target, TRACE_FORMAT)


def save_results(tensors: dict[str, Tensor], target: Path) -> None:
    with replacing(target) as draft:
        draft.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, RESULTS_FORMAT))
