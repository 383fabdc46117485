"""Printing. Our own words are ASCII, which any terminal shows."""

import json
import math

import typer
from rich.console import Console
from rich.table import Table

from keysieve.testing.outcome import LIMITS, Outcome

_LABELS = {
    "wrong_selections": "wrongly selected keys",
    "score_error": "relative error of scores",
    "attention_error": "relative error of attention",
    "mass_kept": "attention mass kept",
    "dense_error": "error against dense attention",
}


def plain(text: str) -> str:
    return text.replace("×", "x")


def show(sections: dict[str, dict[str, str]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for heading, lines in sections.items():
        if lines and heading:
            table.add_row()
            table.add_row(heading, style="bold")
        for name, value in lines.items():
            table.add_row(f"  {name}" if heading else name, plain(value))
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def _duration(microseconds: float) -> str:
    return f"{microseconds:,.0f} us" if microseconds < 10_000 else f"{microseconds / 1000:,.0f} ms"


def print_json(outcome: Outcome, device: str) -> None:
    figures = {name: one if math.isfinite(one) else None for name, one in (outcome.errors | outcome.figures).items()}
    facts = {"layer": outcome.title, "device": device, "scale": outcome.scale, "kernels": outcome.kernels}
    typer.echo(
        json.dumps(facts | {"microseconds": outcome.microseconds, **figures, "passed": outcome.passed}, indent=2)
    )


def print_text(outcome: Outcome, device: str) -> None:
    print(plain(outcome.title), f"Device: {device}", f"Scale: {outcome.scale:.6g} ({outcome.scale_from})", sep="\n")
    errors = {_LABELS[name]: f"{outcome.errors[name]:.2g} (limit {limit:.2g})" for name, limit in LIMITS.items()}
    show(
        {
            "Kernels": outcome.kernels,
            "Time": {stage: _duration(time) for stage, time in outcome.microseconds.items()},
            "Against the fp64 reference": errors,
            "Against dense attention": {_LABELS[name]: f"{value:.3f}" for name, value in outcome.figures.items()},
        }
    )
