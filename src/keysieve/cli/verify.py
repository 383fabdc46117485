"""`keysieve verify`: its inputs, and what it prints."""

import contextlib
import importlib.util
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import typer
from rich.console import Console
from rich.table import Table

from keysieve.cli.report import show
from keysieve.integrations.engines.agreement import MOST_ERROR
from keysieve.integrations.engines.settings import Settings
from keysieve.integrations.engines.vllm.verify import MOST_CHARACTERS_OF_A_TOKEN, Measured, Verdict, verify
from keysieve.runtime.checks import MAX_KEYS
from keysieve.testing.outcome import InputError
from keysieve_plugins import OFF

_MOST_CHARACTERS = MOST_CHARACTERS_OF_A_TOKEN * MAX_KEYS


def _text(file: Path | None) -> str:
    if file is None:
        from pydoc_data.topics import topics  # Python's language reference: half a megabyte of prose and code

        return "\n".join(topics.values())
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(_MOST_CHARACTERS)
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text: {error}") from error
    if not text.strip():
        raise InputError(f"{file} holds no text")
    return text


def _lengths(option: str | None) -> list[int] | None:
    if option is not None and not re.fullmatch(r" *[1-9][0-9]{0,8} *(, *[1-9][0-9]{0,8} *)*", option):
        raise InputError(f"--lengths is {option!r}; it takes prompts' tokens, such as 4096,65536")
    return None if option is None else [int(one) for one in option.split(",")]


def _check_settings() -> None:
    stages = os.environ.get("KEYSIEVE_PLUGIN", "").strip().lower() or "all"
    if stages in OFF:
        raise InputError(f"KEYSIEVE_PLUGIN is {stages!r}; unset it, or name the stages to verify")
    try:
        Settings.read(stages)
    except ValueError as error:
        raise InputError(str(error)) from error


@contextlib.contextmanager
def _with_the_engines_output_on_stderr() -> Iterator[None]:
    """By descriptor, which the engine's processes inherit."""
    sys.stdout.flush()
    ours = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(ours, 1)
        os.close(ours)


def run_verify(model: str, flags: Sequence[str], text: Path | None, lengths: str | None) -> Verdict:
    prompts = _text(text), _lengths(lengths)
    _check_settings()
    if importlib.util.find_spec("vllm") is None:
        raise InputError("verify takes vLLM, which is not installed beside keysieve")
    with _with_the_engines_output_on_stderr():
        return verify(model, flags, *prompts, lambda line: typer.echo(f"keysieve verify: {line}", err=True))


def _gain(one: Measured) -> float | None:
    """None where the engine has no kernel."""
    ours, theirs = one.found.microseconds
    return theirs / ours or None


def print_json(verdict: Verdict, device: str) -> None:
    measured = [
        {"tokens": one.tokens, "phase": one.phase, "stage": one.stage}
        | {name: getattr(one.found, name) for name in ("calls", "wrong_calls", "rows", "tied_rows", "fault")}
        | {"worst_error": one.found.worst_error if math.isfinite(one.found.worst_error) else None}
        | dict(zip(("keysieve_microseconds", "engine_microseconds"), one.found.microseconds, strict=True))
        | {"gain": _gain(one)}
        for one in verdict.measured
    ]
    handed_back = [dict(zip(("stage", "reason", "calls"), one, strict=True)) for one in verdict.handed_back]
    failures = verdict.failures()
    more = {"handed_back": handed_back, "measured": measured, "failures": failures, "passed": not failures}
    typer.echo(json.dumps({"device": device} | verdict._asdict() | more, indent=2))


def print_text(verdict: Verdict, device: str) -> None:
    show(
        {
            "": {"Engine": verdict.engine, "Workers": str(verdict.workers), "Device": device},
            "Stages": dict.fromkeys(verdict.served, "served")
            | {stage: f"the engine's: {why}" for stage, why in verdict.not_served.items()},
            "Calls handed back": {f"{stage}: {why}": f"{count:,}" for stage, why, count in verdict.handed_back},
        }
    )
    table = Table("Tokens", "Phase", "Stage", "Rows", "Tied", "Worst error", "Agrees", "Gain", box=None)
    for one in verdict.measured:
        found = one.found
        error = f"{found.worst_error:.2g}" if one.stage in ("attention", "queries") else ""
        counts = f"{found.rows:,}", f"{found.tied_rows:,}"
        agrees, gain = "NO" if found.fault else "yes", f"{_gain(one):.2f}x" if _gain(one) else "none"
        table.add_row(f"{one.tokens:,}", one.phase, one.stage, *counts, error, agrees, gain)
    if verdict.measured:
        print()
        Console(markup=False, highlight=False, width=120).print(table)
        print(f"\nTied rows differ only in keys whose scores tie. An error may reach {MOST_ERROR:.2g}.")
        print("A gain is the engine's time for the stage over ours, and not the whole model's.")
    if not all(map(_gain, verdict.measured)):
        print("Where there is none, the engine has no kernel, and the rows were compared with keysieve's reference.")
