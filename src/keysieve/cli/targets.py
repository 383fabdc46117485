"""The files that `keysieve run` writes. It replaces only its own results and pictures, and only once they are whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from keysieve.testing.outcome import InputError

RESULTS_FORMAT = {"format": "keysieve-results", "version": "1"}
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
        if target.stat().st_size and _format_of(target) != replaceable:
            raise InputError(f"{flag} is {target}, which holds other data; it takes a new name, or its earlier output")


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path of the same name to write. The target is replaced by it at once, if the block ends well."""
    final = target.resolve()
    with tempfile.TemporaryDirectory(prefix=".keysieve-", dir=final.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        if final.exists():
            shutil.copymode(final, draft)
        draft.replace(final)


def save_results(tensors: dict[str, Tensor], target: Path) -> None:
    with replacing(target) as draft:
        draft.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, RESULTS_FORMAT))
