"""CUDA C++ to machine code through NVRTC, behind a disk cache that processes can share."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CACHE_VARIABLE = "KEYSIEVE_CACHE_DIR"
SHARED_HEADERS = (Path(__file__).parent, Path(__file__).parents[1])
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Program:
    """One variant of a kernel. It may include the `.cuh` files in `folders`, whose names must all differ."""

    source: Path
    entry: str
    defines: tuple[tuple[str, int | str], ...]
    borrows: tuple[Path, ...] = ()

    @property
    def folders(self) -> tuple[Path, ...]:
        return *SHARED_HEADERS, self.source.parent, *self.borrows

    @property
    def flags(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.defines]


def prefixed(defines: Mapping[str, int | str]) -> tuple[tuple[str, int | str], ...]:
    """A `Program`'s defines, from their names without `KS_`."""
    return tuple((f"KS_{name}", value) for name, value in defines.items())


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "keysieve"


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc  # not at import time: CPU tensors never need it

    return nvrtc


def _call(function: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(_nvrtc(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with {status.name}")
    return list(results)


@functools.cache
def nvrtc_version() -> str:
    return "{}.{}".format(*_call("nvrtcVersion"))


@functools.cache
def _texts(source: Path, folders: tuple[Path, ...]) -> dict[str, bytes]:
    headers = sorted(path for folder in folders for path in folder.glob("*.cuh"))
    return {path.name: path.read_bytes() for path in [source, *headers]}


def _options(program: Program, arch: str) -> list[str]:
    return [f"--gpu-architecture={arch}", "--std=c++17", "--ptxas-options=-v", "-default-device", *program.flags]


def build(program: Program, arch: str) -> tuple[bytes, str]:
    """Compiles without the cache. Returns the cubin and the log, which gives registers and spills."""
    (name, text), *headers = _texts(program.source, program.folders).items()
    names, bodies = [name.encode() for name, _ in headers], [body for _, body in headers]
    (handle,) = _call("nvrtcCreateProgram", text, name.encode(), len(headers), bodies, names)
    try:
        options = [option.encode() for option in _options(program, arch)]
        (status,) = _nvrtc().nvrtcCompileProgram(handle, len(options), options)
        raw_log = bytes(_call("nvrtcGetProgramLogSize", handle)[0])
        _call("nvrtcGetProgramLog", handle, raw_log)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC {nvrtc_version()} could not compile {name} for {arch}:\n{log}")
        cubin = bytes(_call("nvrtcGetCUBINSize", handle)[0])
        _call("nvrtcGetCUBIN", handle, cubin)
        return cubin, log
    finally:
        _call("nvrtcDestroyProgram", handle)


def _read_entry(path: Path) -> bytes | None:
    """An entry is its cubin's digest and then the cubin, so a damaged one reads as a miss."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, cubin = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _write_entry(path: Path, cubin: bytes) -> None:
    """Renames a finished file into place, so racing processes need no lock. The cache is optional."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private) / path.name
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)


def cubin_of(program: Program, arch: str) -> bytes:
    """The program's machine code, from the cache if it is there."""
    identity = repr((nvrtc_version(), _options(program, arch), _texts(program.source, program.folders)))
    path = cache_folder() / f"{program.entry}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.bin"
    cubin = _read_entry(path)
    if cubin is None:
        cubin, _ = build(program, arch)
        _write_entry(path, cubin)
    return cubin
