"""Builds a CUDA kernel with the host's C++ compiler."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from keysieve.runtime import compiler

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "emulator"
COMPILER = os.environ.get("CXX", "g++")
SHARED = ("scheduler", "instructions", "ordering")

# Fortified `longjmp` refuses to change stacks.
OPTIONS = ["-std=c++17", "-pipe", "-fPIC", "-fno-strict-aliasing", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"]
OPTIONS += ["-fno-exceptions", "-fno-asynchronous-unwind-tables"]
# ordering.cpp takes the sanitizer's calls, so its library is left out.
WATCHED = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
LIBRARIES = ["-nodefaultlibs", "-lstdc++", "-lm", "-lc", "-lgcc", "-Wl,--no-undefined"]


def compiled(name, identity, *arguments, source=None):
    """The compiler's output, which is kept under a digest of `identity`."""
    target = BUILDS / hashlib.sha256(repr((COMPILER, OPTIONS, identity)).encode()).hexdigest()[:24] / name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_suffix(f".{os.getpid()}")
        subprocess.run([COMPILER, *OPTIONS, *arguments, "-o", draft], input=source, text=True, check=True)
        draft.replace(target)
    return target


@functools.cache
def build(program):
    """Most kernels run for less time than they take to compile, so only what they share is optimised in full."""
    own = [path.read_bytes() for path in sorted(HERE.rglob("*.[ch]*")) if path.suffix != ".pyc"]
    options = ["-Og", *WATCHED * ("kernels/include/ptx_ampere.cuh" in compiler.included(program.text))]
    header = compiled("machine.h.gch", (own, options), *options, f"-I{HERE}", "-x", "c++-header", HERE / "machine.h")
    shared = [compiled(f"{name}.o", own, "-O3", f"-I{HERE}", "-c", HERE / f"{name}.cpp") for name in SHARED]
    includes = [f"-I{folder}" for folder in (header.parent, HERE, compiler.ROOT)]  # ours hide the real PTX headers
    source = f'#include <machine.h>\n{program.text}#define KERNEL_NAME {program.entry}\n#include "main.cpp"\n'
    identity = (source, compiler.included(program.text), own)
    arguments = (*options, "-shared", *includes, *shared, "-x", "c++", "-", *LIBRARIES)
    library = compiled("kernel.so", identity, *arguments, source=source)
    emulate = ctypes.CDLL(str(library)).emulate
    emulate.restype = ctypes.c_char_p
    return emulate
