"""Showing what `evaluate` found, as a table, as JSON and as a picture."""

import dataclasses
import json
import math
import statistics
from pathlib import Path

import typer
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from keysieve.integrations.transformers.retrofit.evaluate import BEST, DENSE, OURS, SINKS, WINDOW, Report

_LABELS = {DENSE: "Dense", OURS: "keysieve", BEST: "The best k keys", WINDOW: f"A window with {SINKS} sinks"}


def _title(model: str, report: Report) -> str:
    return f"{model}: k = {report.recipe.k:,} in {report.windows} x {report.context:,} tokens"


def print_text(model: str, report: Report) -> None:
    table = Table("", box=None, pad_edge=False)
    for heading in ("Perplexity", "Over dense", "Mass kept", "In the worst layer", "Copied"):
        table.add_column(heading, justify="right")
    for method, (perplexity, copied, kept) in report.methods.items():
        over, masses = perplexity / report.methods[DENSE].perplexity - 1, kept.values()
        figures = f"{perplexity:.3f}", f"{over:+.1%}", f"{statistics.mean(masses):.3f}", f"{min(masses):.3f}"
        table.add_row(_LABELS[method], *figures, f"{copied:.0%}")
    typer.echo(_title(model, report))
    Console(markup=False, highlight=False, width=120).print(table)
    typer.echo(f"Copied: of a shuffled passage of {report.passage} tokens, from {report.distance:,} back.")
    typer.echo(f"Layers left dense: {', '.join(map(str, report.dense_layers)) or 'none'}.")


def print_json(model: str, report: Report) -> None:
    def finite(figure: float) -> float | None:
        return figure if math.isfinite(figure) else None

    methods = {
        method: {"perplexity": finite(one.perplexity), "copied": one.copied}
        | {"mass_kept": {layer: finite(mass) for layer, mass in one.mass_kept.items()}}
        for method, one in report.methods.items()
    }
    facts = report._asdict() | {"recipe": dataclasses.asdict(report.recipe), "methods": methods}
    typer.echo(json.dumps({"model": model} | facts, indent=2))


def plot(model: str, report: Report, path: Path) -> None:
    figure, colours = Figure(figsize=(13, 4), layout="constrained"), ["0.5", "C0", "C2", "C1"]
    by_layer, perplexity, copied = figure.subplots(1, 3, width_ratios=[2, 1, 1])
    labels, qualities = [_LABELS[method] for method in report.methods], list(report.methods.values())
    for label, quality, colour in zip(labels, qualities, colours, strict=True):
        by_layer.plot(*zip(*quality.mass_kept.items(), strict=True), ".-", label=label, color=colour)
    by_layer.set(xlabel="layer", ylabel="attention mass kept")
    by_layer.legend()
    perplexity.bar_label(perplexity.barh(labels, [one.perplexity for one in qualities], color=colours), fmt="%.2f")
    copied.bar_label(copied.barh(labels, [100 * one.copied for one in qualities], color=colours), fmt="%.0f")
    perplexity.set(xlabel="perplexity")
    copied.set(xlabel=f"% copied from {report.distance:,} back", yticks=[])
    for axes in (perplexity, copied):
        axes.invert_yaxis()
        axes.margins(x=0.2)
    figure.suptitle(_title(model, report), fontsize=10, parse_math=False)
    figure.savefig(path, dpi=130)
