"""`vllm serve` as a user starts it: in several processes, with the cache sized by the engine."""

import itertools
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


def answer(model: str, stages: str, options: dict, prompt_tokens: int = 8192) -> dict:
    """Starts a server on loopback, and asks it for one completion. The server's log goes to our own output."""
    port, flags = _free_port(), itertools.starmap(_flag, options.items())
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--skip-tokenizer-init", *flags]
    body = {"prompt": [3 + n % 250 for n in range(prompt_tokens)], "max_tokens": 16, "ignore_eos": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    environment = os.environ | {"KEYSIEVE_PLUGIN": stages}
    with subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"], env=environment) as server:
        try:
            while server.poll() is None:
                try:
                    with urllib.request.urlopen(request) as reply:
                        return json.load(reply)["usage"]
                except urllib.error.URLError as error:
                    if not isinstance(error.reason, ConnectionRefusedError):
                        raise
                    time.sleep(0.5)
        finally:
            server.terminate()
    raise RuntimeError(f"the server ended with status {server.returncode} before it answered")
