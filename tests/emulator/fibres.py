"""A stand-in for `launcher.launch` that builds a CUDA kernel with the host's C++ compiler."""

import ctypes
import functools
import hashlib
import os
import struct
import subprocess
import zlib
from pathlib import Path

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "emulator"
COMPILER = os.environ.get("CXX", "g++")


# Fortified `longjmp` refuses to change stacks.
OPTIONS = ["-std=c++17", "-O1", "-fPIC", "-fno-strict-aliasing", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"]


def compiled(name, identity, *arguments):
    """The compiler's output, which is kept under a digest of `identity`."""
    target = BUILDS / hashlib.sha256(repr((COMPILER, OPTIONS, identity)).encode()).hexdigest()[:24] / name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_suffix(f".{os.getpid()}")
        subprocess.run([COMPILER, *OPTIONS, *arguments, "-o", draft], check=True)
        draft.replace(target)
    return target


@functools.cache
def build(program):
    folders = (HERE, *program.folders)
    texts = [path.read_bytes() for folder in folders for path in sorted(folder.glob("*.[ch]*"))]
    standard = compiled("standard.h.gch", (HERE / "standard.h").read_bytes(), "-x", "c++-header", HERE / "standard.h")
    includes = [f"-I{folder}" for folder in (standard.parent, *folders)]
    kernel = [f'-DKERNEL_FILE="{program.source}"', f"-DKERNEL_NAME={program.entry}", *program.flags]
    library = compiled("kernel.so", (program, texts), "-shared", *includes, *kernel, HERE / "main.cpp")
    emulate = ctypes.CDLL(str(library)).emulate
    emulate.restype = ctypes.c_char_p
    return emulate


def tensor_map(_, address, pages, page_stride, page_size, box_tokens):
    return address, pages, page_stride, page_size, box_tokens, *[0] * 11


class Launcher:
    """Each launch gets the next of a sequence of schedules, which `name` seeds."""

    def __init__(self, name):
        self.seed = zlib.crc32(name.encode()) >> 2

    def __call__(self, kernel, device, blocks, shared_bytes, fields):
        assert shared_bytes <= kernel.max_shared_bytes
        self.seed += 1
        params = struct.pack(f"{kernel.fields}q", *fields)
        fault = build(kernel.program)(params, blocks, kernel.cluster, kernel.threads, shared_bytes, self.seed)
        assert fault is None, fault.decode()
