"""Work that needs a process of its own, in which Triton compiles instead of interpreting."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["keysieve"])


def _environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return inherited | {"PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT}", **variables}


def _with_variables(variables, function, *arguments):
    os.environ.update(variables)
    return function(*arguments)


def forked(function, *arguments, **variables):
    """The call's future. Its process starts with keysieve imported, which spares seconds, and nothing else done."""
    with mock.patch.dict(os.environ, _environment(), clear=True):
        pool = ProcessPoolExecutor(1, _FORKS)
        future = pool.submit(_with_variables, variables, function, *arguments)
    pool.shutdown(wait=False)
    return future


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, env=_environment(**variables), stdout=subprocess.PIPE, text=True)


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output
