"""python -m benchmarks.report: rewrites the docs' tables and chart from the files in results/.

A table goes between the lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmarks import model_tables
from benchmarks.recorded import PEERS, beside_peers, best_peer, compared, read, rows_of, speed, table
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
PORTABLE = {
    **{suite: OPERATIONS[suite] for suite in ("indexer", "attention", "topk")},
    "attention-fp8": "`sparse_attention` on an FP8 cache",
    **dict.fromkeys(("blocks", "blocks-fp8"), OPERATIONS["blocks"]),
    **dict.fromkeys(("gqa", "gqa-fp8"), OPERATIONS["gqa"]),
    "gqa-tokens": "`sparse_attention` on a `KVCache`",
}


def mean_and_range(speeds: list[float]) -> list[str]:
    return [f"**{geometric_mean(speeds):.2f}×**", f"{min(speeds):.2f}× to {max(speeds):.2f}×"]


def summary() -> str:
    lines = []
    for suite, operation in OPERATIONS.items():
        rows = compared(suite)
        speeds = [speed(row) for row in rows]
        peers = ", ".join(sorted({PEERS[best_peer(row)] for row in rows}))
        lines.append([operation, peers, len(rows), *mean_and_range(speeds)])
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


def pruning(suite: str) -> str:
    times = [(row["shape"], row["keysieve"], row["keysieve_unpruned"]) for row in rows_of(suite)]
    return table(["Shape", "keysieve", "Unpruned", "Speed"], [[shape, a, b, f"{b / a:.2f}×"] for shape, a, b in times])


def prompts() -> str:
    return table(
        ["Shape", "keysieve, ms"], [[row["shape"], row["keysieve"] / 1000] for row in rows_of("indexer-prompts")]
    )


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


def wide_fp8() -> str:
    speeds: dict[str, dict[str, str]] = {}
    for row in rows_of("attention-wide-fp8"):
        shape, keys = row["shape"].split(" of ")
        speeds.setdefault(shape, {})[f"{int(keys) >> 10}K keys"] = f"{speed(row):.2f}×"
    return table(["Rows", *next(iter(speeds.values()))], [[shape, *own.values()] for shape, own in speeds.items()])


def gradients(suite: str) -> str:
    def line(row: dict) -> list[object]:
        rate, peers = f"{row['floor'] / row['keysieve'] * BF16_FLOP / 1e6:.0f}", ["", "", ""]
        if PEERS.keys() & row.keys():
            peers[:2] = f"{row[best_peer(row)] / 1000:,.1f} ({PEERS[best_peer(row)]})", f"{speed(row):.2f}×"
        if theirs := row.get("cudnn_deterministic"):
            peers[2] = f"{theirs / 1000:,.1f} ({theirs / row['keysieve']:.2f}×)"
        return [row["shape"], row["keysieve"] / 1000, rate, *peers]

    headings = ["Shape", "keysieve, ms", "TFLOP/s"]
    if beside_peers(suite):
        headings += ["Fastest peer, ms", "Against it", "cuDNN's deterministic mode, ms"]
    return table(headings, [line(row)[: len(headings)] for row in rows_of(suite)])


def portable_summary() -> str:
    groups: dict[str, list[float]] = {}
    for row in rows_of("portable"):
        suite, shape = row["shape"].split(": ")
        phase = "".join(f", {one}" for one in ("decode", "prefill") if one in shape)
        groups.setdefault(PORTABLE[suite] + phase, []).append(row["keysieve_tuned"] / row["keysieve"])
    lines = [[name, len(speeds), *mean_and_range(speeds)] for name, speeds in groups.items()]
    return table(["Operation", "Shapes", "Of the tuned speed, geometric mean", "Range"], lines)


def tables() -> dict[str, str]:
    outputs = {"keysieve_positions_only": "Positions", "keysieve_slots_only": "Slots", "keysieve": "Both"}
    return {
        "summary": summary(),
        "portable-summary": portable_summary(),
        "portable": against_ourselves("portable", "keysieve_tuned", "Portable", "Tuned"),
        **model_tables.tables(),
        "gradients": gradients("training"),
        "warm-up-loss": gradients("warm-up-loss"),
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
        "wide-fp8": wide_fp8(),
        "pruning": pruning("indexer-pruning"),
        "layers": pruning("indexer-layer"),
        "prompts": prompts(),
        **{suite: against_peers(suite) for suite in ("gqa-fp8", "attention-v4")},
        "eager": eager(),
        "warm-up": warm_up(),
        **{suite: against_peers(suite) for suite in (*OPERATIONS, "indexer-trace", "attention-fp8", "queries")},
        **{suite: against_peers(suite) for suite in ("attention-overlap", "gqa-tokens", "adapters", "adapters-eager")},
        "capacity": against_ourselves(
            "indexer-capacity", "keysieve_tight", "Table for 1M keys", "Table that just fits"
        ),
        "indexer-bf16": against_ourselves("indexer-bf16", "keysieve_fp8", "bf16 keys", "FP8 keys"),
        "gating": columns(
            "indexer-gating", keysieve="Fused", keysieve_ungated="Score matrix", keysieve_redone="Every threshold wrong"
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
