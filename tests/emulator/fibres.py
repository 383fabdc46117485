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


# Fortified `longjmp` refuses to change stacks.
OPTIONS = ["-std=c++17", "-O1", "-fPIC", "-fno-strict-aliasing", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"]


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
    own = [path.read_bytes() for path in sorted(HERE.rglob("*.[ch]*")) if path.suffix != ".pyc"]
    standard = compiled("standard.h.gch", (HERE / "standard.h").read_bytes(), "-x", "c++-header", HERE / "standard.h")
    includes = [f"-I{folder}" for folder in (standard.parent, HERE, compiler.ROOT)]  # ours hide the real PTX headers
    source = f'#include <standard.h>\n{program.text}#define KERNEL_NAME {program.entry}\n#include "main.cpp"\n'
    identity = (source, compiler.included(program.text), own)
    library = compiled("kernel.so", identity, "-shared", *includes, "-x", "c++", "-", source=source)
    emulate = ctypes.CDLL(str(library)).emulate
    emulate.restype = ctypes.c_char_p
    return emulate
