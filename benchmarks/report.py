"""python -m benchmarks.report: rewrites the docs' tables and chart from the files in results/.

A table goes between the lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmarks.recorded import PEERS, beside_peers, best_peer, compared, read, rows_of, speed
from benchmarks.timing import BF16_FLOP

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPERATIONS = {
    "layer": "A layer at 8 or 16 heads: select, then attend",
    "indexer": "`select_tokens`",
    "attention": "`sparse_attention`",
    "topk": "`topk`",
    "blocks": "`select_blocks`",
    "gqa": "`block_attention` and `paged_attention`",
}

SERVED = {
    "deepseek-v3.2": "DeepSeek-V3.2",
    "deepseek-v3.2-wide": "V3.2, 128 heads",
    "glm-5": "GLM-5",
    "deepseek-v4": "DeepSeek-V4",
    "minimax-m3": "MiniMax-M3",
}
HEADLINES = {
    "first token 0+4096, ms": "First token, 4K",
    "first token 0+131072, ms": "First token, 128K",
    "first token 32768+512, ms": "A turn of 512 after 32K",
    "decode layer 1x131072, µs": "Decode layer, 128K",
    "40 mixed requests and one of 128K, ms": "Mixed traffic",
}


def table(headings: Iterable[str], lines: Iterable[Iterable[object]]) -> str:
    cells = [[f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in line] for line in lines]
    headings = list(headings)
    rule = ["---"] + ["---:"] * (len(headings) - 1)
    return "\n".join(f"| {' | '.join(line)} |" for line in [headings, rule, *cells])


def summary() -> str:
    lines = []
    for suite, operation in OPERATIONS.items():
        rows = compared(suite)
        speeds = [speed(row) for row in rows]
        peers = ", ".join(sorted({PEERS[best_peer(row)] for row in rows}))
        figures = [f"**{geometric_mean(speeds):.2f}×**", f"{min(speeds):.2f}× to {max(speeds):.2f}×"]
        lines.append([operation, peers, len(rows), *figures])
    return table(["Operation", "Fastest peers", "Shapes", "Our speed, geometric mean", "Range"], lines)


def against_peers(suite: str, **others: str) -> str:
    """`others` heads columns that do less than we do, and so are not peers."""
    rows = beside_peers(suite)
    headings = {"floor": "Floor", "keysieve": "keysieve", "keysieve_one_split": "keysieve, one split"}
    headings |= {"keysieve_unbundled": "keysieve, row by row"} | PEERS | {"sglang_one_split": "SGLang, one split"}
    headings |= others
    shown = [column for column in headings if any(column in row for row in rows)]
    lines = [[row["shape"], *(row.get(column, "") for column in shown), f"{speed(row):.2f}×"] for row in rows]
    return table(["Shape", *(headings[column] for column in shown), "Against the best"], lines)


def columns(suite: str, **headings: str) -> str:
    lines = [[row["shape"], *(row.get(column, "") for column in headings)] for row in rows_of(suite)]
    return table(["Shape", *headings.values()], lines)


def new_keys() -> str:
    times = [(row["shape"], row["floor"], row["keysieve"]) for row in rows_of("models") if "floor" in row]
    return table(
        ["Shape", "Floor", "keysieve", "Of the floor"], [[*line, f"{line[1] / line[2]:.0%}"] for line in times]
    )


def candidates() -> str:
    alone = [row for row in rows_of("models") if row.keys() == {"suite", "shape", "keysieve"}]
    return table(["Shape", "keysieve"], [[row["shape"], row["keysieve"]] for row in alone])


def against_ourselves(suite: str, other: str, *headings: str) -> str:
    times = [(row["shape"], row["keysieve"], row[other]) for row in rows_of(suite)]
    return table(["Shape", *headings, "Ratio"], [[shape, a, b, f"{a / b:.2f}×"] for shape, a, b in times])


def eager() -> str:
    ours = {"keysieve": "With `out=`", "keysieve_allocating": "Without", "keysieve_changing": "Rows change"}
    ours |= {"keysieve_unseen": "First at a size"}
    lines = []
    for row in rows_of("eager"):
        peer = f"{row[best_peer(row)]} ({PEERS[best_peer(row)]})" if PEERS.keys() & row.keys() else ""
        lines.append([row["shape"], *(row.get(column, "") for column in ours), peer])
    return table(["Call", *ours.values(), "Peer"], lines)


def warm_up() -> str:
    headings = {
        "shape": "Model",
        "kernels": "Kernels",
        "seconds": "Seconds, cold",
        "seconds_cached": "Seconds, from disk",
    }
    headings |= {"compiled_later": "Compiled in 200 steps"}
    return table(headings.values(), [[row[column] for column in headings] for row in read("warm-up-h100.json")])


def by_input() -> str:
    times: dict[str, dict[str, float]] = {}
    for row in rows_of("topk-inputs"):
        shape, kind = row["shape"].split(": ")
        times.setdefault(kind, {})[shape] = row["keysieve"]
    normal = times.pop("normal")
    ratios = [[kind, *(f"{taken[shape] / normal[shape]:.2f}×" for shape in normal)] for kind, taken in times.items()]
    return table(["Scores", *normal], [["normal, in µs", *normal.values()], *ratios])


def models() -> str:
    def cost(run: dict) -> str:
        return f"{run['ms']:,.0f} ms, {run['gib']:.1f} GiB"

    def longest(tokens: int, limit: int | None) -> str:
        return f"{tokens:,}" + (" or more" if tokens == limit else "")

    def errors(row: dict) -> str:
        return f"{row['stock_error']:.4f}, {row['keysieve_error']:.4f}" if "stock_error" in row else "not measured"

    figures = {
        "Logits' error: stock, ours": errors,
        "Longest context, stock": lambda row: longest(row["stock_longest"], row.get("stock_limit")),
        "Prefill at that length, stock": lambda row: cost(row["stock"]),
        "The same, ours": lambda row: cost(row["keysieve"]),
        "Prefill of 131,072, ours": lambda row: cost(row["keysieve_long"]),
        "Longest context, ours": lambda row: longest(row["keysieve_longest"], row["limit"]),
    }
    lines = [[f"`{row['shape']}`", *(cell(row) for cell in figures.values())] for row in read("models-h100.json")]
    return table(["Family", *figures], lines)


def gradients() -> str:
    def line(row: dict) -> list[object]:
        rate, peer = f"{row['floor'] / row['keysieve'] * BF16_FLOP / 1e6:.0f}", ["", ""]
        if PEERS.keys() & row.keys():
            peer = [f"{row[best_peer(row)] / 1000:,.1f} ({PEERS[best_peer(row)]})", f"{speed(row):.2f}×"]
        return [row["shape"], row["keysieve"] / 1000, rate, *peer]

    return table(["Shape", "keysieve, ms", "TFLOP/s", "Peer, ms", "Against it"], map(line, rows_of("training")))


def tokens() -> str:
    def cell(ms: float | None) -> str:
        return "does not compile" if ms is None else f"{ms:.2f}"

    rows = [row for row in read("models-h100.json") if row.get("keysieve_token_ms")]
    lines = [[f"`{row['shape']}`", cell(row["stock_token_ms"]), cell(row["keysieve_token_ms"])] for row in rows]
    return table(["Family", "Stock, ms", "Ours, ms"], lines)


def _served() -> dict[str, dict[str, dict]]:
    """By model, and then by shape."""
    runs: dict[str, dict[str, dict]] = {}
    for row in read("serving-h100.json"):
        name = "V3.2, FP8 cache" if row["options"] else SERVED[row["model"]]
        runs.setdefault(name, {})[row["shape"]] = row
    return runs


def serving_gains() -> str:
    lines = [
        [name, *(f"{run[shape]['stock'] / run[shape]['keysieve']:.2f}×" for shape in HEADLINES)]
        for name, run in _served().items()
    ]
    return table(["Model", *HEADLINES.values()], lines)


def serving() -> str:
    def cell(row: dict) -> str:
        return f"{row['stock']:,.1f} → {row['keysieve']:,.1f} (**{row['stock'] / row['keysieve']:.2f}×**)"

    runs = _served()
    shapes = [shape for shape in next(iter(runs.values())) if shape != "checks"]
    lines = [
        [shape.capitalize().replace("128k", "128K"), *(cell(run[shape]) for run in runs.values())] for shape in shapes
    ]
    return table(["Stock → keysieve", *runs], [["Layers", *(run["checks"]["layers"] for run in runs.values())], *lines])


def agreement() -> str:
    lines = []
    for name, run in _served().items():
        found, later = run["checks"]["agreement"], run["checks"]["compiled_after_start_up"]
        lines.append(
            [name, f"{found['lists_that_differ']:,} of {found['lists']:,}", f"{found['worst_error']:.4f}", later]
        )
    return table(["Model", "Selections that differ", "Worst row's error", "Compiled after start-up"], lines)


def tables() -> dict[str, str]:
    outputs = {"keysieve_positions_only": "Positions", "keysieve_slots_only": "Slots", "keysieve": "Both"}
    return {
        "summary": summary(),
        "models": models(),
        "tokens": tokens(),
        "gradients": gradients(),
        "newer-models": against_peers("models", candidates_as_context="Those, on 16K keys"),
        "new-keys": new_keys(),
        "candidates": candidates(),
        "blocks-fp8": columns(
            "blocks-fp8",
            keysieve="keysieve",
            keysieve_bf16="keysieve, bf16 keys",
            flashinfer="FlashInfer",
            flashinfer_scores="FlashInfer, scoring alone",
        ),
        "eager": eager(),
        "warm-up": warm_up(),
        "serving-gains": serving_gains(),
        "serving": serving(),
        "agreement": agreement(),
        **{suite: against_peers(suite) for suite in (*OPERATIONS, "indexer-trace", "attention-fp8", "queries")},
        **{suite: against_peers(suite) for suite in ("attention-overlap", "adapters", "adapters-eager")},
        "capacity": against_ourselves(
            "indexer-capacity", "keysieve_tight", "Table for 1M keys", "Table that just fits"
        ),
        "indexer-bf16": against_ourselves("indexer-bf16", "keysieve_fp8", "bf16 keys", "FP8 keys"),
        "gating": columns(
            "indexer-gating", keysieve="Gated", keysieve_ungated="Score matrix", keysieve_redone="Every gate wrong"
        ),
        "padding": columns("attention-padding", keysieve="Padded to 2,048", keysieve_tight="No padding"),
        "outputs": columns("topk", **outputs),
        "inputs": by_input(),
        "lengths": columns(
            "topk-lengths", keysieve="1M wide", keysieve_tight="Equal and tight", sglang="SGLang, 1M wide"
        ),
        "hints": columns("topk-hints", keysieve="Hinted", keysieve_unhinted="Unhinted", keysieve_radix="Full radix"),
    }


def rendered(page: Path) -> str:
    made = tables()
    marked = r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)"
    return re.sub(marked, lambda found: f"{found[1]}{made[found[2]]}\n{found[3]}", page.read_text("utf-8"), flags=re.S)


def draw_chart(path: Path) -> None:
    figure = Figure(figsize=(16, 9.5), layout="constrained")
    panels = figure.subplots(2, 3, height_ratios=(3, 2)).flat
    for axes, (suite, operation) in zip(panels, OPERATIONS.items(), strict=True):
        speeds = {row["shape"]: speed(row) for row in reversed(compared(suite))}
        colours = ["#2a6fb0" if value >= 1 else "#c8742b" for value in speeds.values()]
        axes.bar_label(
            axes.barh(list(speeds), list(speeds.values()), color=colours),
            fmt="%.2f",
            padding=2,
            fontsize=8,
        )
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.set_title(operation.replace("`", ""), fontsize=10)
        axes.set_xlabel("speed against the fastest peer (H100)")
        axes.tick_params(axis="y", labelsize=8, length=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.12, y=0.02)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    for each_page in PAGES:
        each_page.write_text(rendered(each_page), "utf-8")
    draw_chart(ROOT / "docs" / "speed.png")
