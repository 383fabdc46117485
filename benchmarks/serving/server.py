"""`vllm serve` as a user starts it: in several processes, with the cache sized by the engine."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


def flags(options: dict) -> list[str]:
    return list(itertools.starmap(_flag, options.items()))


@contextlib.contextmanager
def serving(model: str, stages: str, options: dict) -> Iterator[str]:
    """The address of a server on loopback, once it is ready. Its log goes to our own output."""
    port, environment = _free_port(), os.environ | {"KEYSIEVE_PLUGIN": stages}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--skip-tokenizer-init"]
    with subprocess.Popen([*command, *flags(options), "--host=127.0.0.1", f"--port={port}"], env=environment) as server:
        try:
            while not _is_ready(address := f"http://127.0.0.1:{port}"):
                if server.poll() is not None:
                    raise RuntimeError(f"the server ended with status {server.returncode} before it was ready")
                time.sleep(0.5)
            yield address
        finally:
            server.terminate()


def _is_ready(address: str) -> bool:
    try:
        with urllib.request.urlopen(f"{address}/health"):
            return True
    except urllib.error.URLError as error:
        if not isinstance(error.reason, ConnectionRefusedError):
            raise
        return False


def complete(address: str, prompt_tokens: int = 8192) -> dict:
    body = {"prompt": [3 + n % 250 for n in range(prompt_tokens)], "max_tokens": 16, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    with urllib.request.urlopen(
        urllib.request.Request(f"{address}/v1/completions", json.dumps(body).encode(), headers)
    ) as reply:
        return json.load(reply)["usage"]


def scrape(address: str) -> dict[str, float]:
    """Each series of /metrics, by its name and labels."""
    with urllib.request.urlopen(f"{address}/metrics") as reply:
        lines = [line.rpartition(" ") for line in reply.read().decode().splitlines() if not line.startswith("#")]
    return {series: float(value) for series, _, value in lines}
