"""The entry points that SGLang and vLLM call. They lie outside the package, so that by default nothing is imported."""

import importlib
import os


def _start(engine: str) -> None:
    if setting := os.environ.get("KEYSIEVE_PLUGIN", "").strip():
        importlib.import_module(f"keysieve.integrations.engines.{engine}").start(setting)


def sglang() -> None:
    _start("sglang")


def vllm() -> None:
    _start("vllm")
