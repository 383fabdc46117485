"""Kernels to machine code. CUDA C++ goes through NVRTC, behind a disk cache that processes can share.

An `arch` is a `Gpu.target`.
"""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

CACHE_VARIABLE = "KEYSIEVE_CACHE_DIR"
ROOT = Path(__file__).parents[1]  # includes are paths from here
_DIGEST_BYTES = hashlib.sha256().digest_size


class Binary(NamedTuple):
    cubin: bytes
    entry: str
    threads: int
    shared_bytes: int


class Kernel(Protocol):
    """One variant of a kernel. Equal ones are compiled once."""

    language: ClassVar[str]

    @property
    def name(self) -> str: ...
    @property
    def cluster(self) -> int: ...
    @property
    def pdl(self) -> bool: ...
    def build(self, arch: str) -> Binary: ...
    def __hash__(self) -> int: ...


_locks: dict[tuple[Kernel, str], threading.Lock] = {}
binaries: dict[tuple[Kernel, str], Binary] = {}


def binary_of(kernel: Kernel, arch: str) -> Binary:
    """Threads may build different kernels at once. For the same one, all but the first wait."""
    with _locks.setdefault((kernel, arch), threading.Lock()):
        if (kernel, arch) not in binaries:
            binaries[kernel, arch] = kernel.build(arch)
        return binaries[kernel, arch]


@dataclass(frozen=True)
class Program:
    """A translation unit, which defines some macros and includes a `.cu` file."""

    entry: str
    text: str

    @classmethod
    def of(cls, source: str, entry: str, defines: Mapping[str, int | str]) -> "Program":
        """`source` is a path from `ROOT`, and each name in `defines` gets the prefix `KS_`."""
        macros = (
            f"#define KS_{name} {int(value) if isinstance(value, bool) else value}\n" for name, value in defines.items()
        )
        return cls(entry, "".join(macros) + f'#include "{source}"\n')


@dataclass(frozen=True)
class CudaKernel:
    """A program that takes one struct, and how its CTAs are launched."""

    program: Program
    threads: int
    max_shared_bytes: int
    cluster: int = 1
    pdl: bool = False

    language: ClassVar[str] = "CUDA"

    @property
    def name(self) -> str:
        return self.program.entry

    def build(self, arch: str) -> Binary:
        return Binary(cubin_of(self.program, arch), self.program.entry, self.threads, self.max_shared_bytes)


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
    """With its build number, which only the header of its output gives. Patch releases fix miscompilations."""
    (handle,) = _call("nvrtcCreateProgram", b"", b"empty.cu", 0, [], [])
    try:
        _call("nvrtcCompileProgram", handle, 0, [])
        ptx = bytes(_call("nvrtcGetPTXSize", handle)[0])
        _call("nvrtcGetPTX", handle, ptx)
    finally:
        _call("nvrtcDestroyProgram", handle)
    return str(re.findall(rb"release [\d.]+, V([\d.]+)", ptx)[0].decode())


@functools.cache
def _source(path: str) -> str:
    return (ROOT / path).read_text(encoding="utf-8")


def included(text: str) -> dict[str, str]:
    """Every file that a text includes, directly or not, by its path."""
    found: dict[str, str] = {}
    waiting = [text]
    while waiting:
        for path in re.findall(r'^#include "(.+)"', waiting.pop(), re.MULTILINE):
            if path not in found:
                found[path] = _source(path)
                waiting.append(found[path])
    return found


def _options(arch: str) -> list[str]:
    code, older, _ = arch.partition(":")
    named = code.replace("sm_", "compute_") if older else code
    return [f"--gpu-architecture={named}", "--std=c++17", "--ptxas-options=-v", "-default-device"]


def assemble(ptx: bytes, arch: str) -> tuple[bytes, str]:
    """An older architecture's PTX, for the machine that `arch` ends with. Returns what `build` does."""
    from cuda.bindings import nvjitlink

    handle = nvjitlink.create(2, [f"-arch={arch.rpartition(':')[2].rstrip('a')}", "-Xptxas=-v"])
    try:
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel.ptx")
        nvjitlink.complete(handle)
        cubin, log = bytearray(nvjitlink.get_linked_cubin_size(handle)), bytearray(nvjitlink.get_info_log_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
        nvjitlink.get_info_log(handle, log)
        return bytes(cubin), log.rstrip(b"\0").decode(errors="replace")
    finally:
        nvjitlink.destroy(handle)


def build(program: Program, arch: str) -> tuple[bytes, str]:
    """Compiles without the cache. Returns the cubin and the log, which gives registers and spills."""
    name, headers = f"{program.entry}.cu", included(program.text)
    paths, bodies = [path.encode() for path in headers], [body.encode() for body in headers.values()]
    (handle,) = _call("nvrtcCreateProgram", program.text.encode(), name.encode(), len(headers), bodies, paths)
    try:
        options = [option.encode() for option in _options(arch)]
        (status,) = _nvrtc().nvrtcCompileProgram(handle, len(options), options)
        raw_log = bytes(_call("nvrtcGetProgramLogSize", handle)[0])
        _call("nvrtcGetProgramLog", handle, raw_log)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC {nvrtc_version()} could not compile {name} for {arch}:\n{log}")
        form = "PTX" if ":" in arch else "CUBIN"
        code = bytes(_call(f"nvrtcGet{form}Size", handle)[0])
        _call(f"nvrtcGet{form}", handle, code)
        return assemble(code, arch) if form == "PTX" else (code, log)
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


def cached(name: str, identity: object, make: Callable[[], tuple[bytes, str]]) -> bytes:
    """Machine code from the cache, or else from `make`."""
    path = cache_folder() / f"{name}-{hashlib.sha256(repr((nvrtc_version(), identity)).encode()).hexdigest()[:32]}.bin"
    cubin = _read_entry(path)
    if cubin is None:
        cubin, _ = make()
        _write_entry(path, cubin)
    return cubin


def cubin_of(program: Program, arch: str) -> bytes:
    identity = (arch, _options(arch), program.text, included(program.text))
    return cached(program.entry, identity, lambda: build(program, arch))
