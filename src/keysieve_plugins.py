"""The entry points that SGLang and vLLM call. They lie outside the package, so that by default nothing is imported."""

import importlib
import os

OFF = ("", "0", "off", "none", "no", "false")


def _start(engine: str) -> None:
    setting = os.environ.get("KEYSIEVE_PLUGIN", "").strip().lower()
    if setting not in OFF:
        importlib.import_module(f"keysieve.integrations.engines.{engine}").start(setting)


def sglang() -> None:
    _start("sglang")


def vllm() -> None:
    _start("vllm")
