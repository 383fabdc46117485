"""A stand-in for `launcher.launch` that builds a CUDA kernel with the host's C++ compiler."""

import ctypes
import functools
import hashlib
import os
import struct
import subprocess
import zlib
from pathlib import Path

from keysieve.runtime import compiler

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "emulator"
COMPILER = os.environ.get("CXX", "g++")


@functools.cache
def build(program):
    folders = (*compiler.SHARED_HEADERS, program.source.parent)
    sources = sorted([*HERE.glob("*.c*"), *(path for folder in folders for path in folder.glob("*.cu*"))])
    digest = hashlib.sha256(repr((program, [path.read_bytes() for path in sources])).encode()).hexdigest()
    library = BUILDS / f"{digest[:24]}.so"
    if not library.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fvisibility=hidden"]
        kernel = [f'-DKERNEL_FILE="{program.source}"', f"-DKERNEL_NAME={program.entry}", *program.flags]
        includes = [f"-I{folder}" for folder in (HERE, *folders)]
        subprocess.run([COMPILER, *options, *includes, *kernel, HERE / "main.cpp", "-o", draft], check=True)
        draft.replace(library)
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
