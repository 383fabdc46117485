"""The docs' tables for whole models, in transformers and in a server."""

from collections.abc import Callable

from benchmarks.recorded import read, table

SERVED = {
    "deepseek-v3.2": "DeepSeek-V3.2",
    "deepseek-v3.2-wide": "V3.2, 128 heads",
    "glm-5": "GLM-5",
    "deepseek-v4": "DeepSeek-V4",
    "minimax-m3": "MiniMax-M3",
}
TEXTS = {
    "bible": "The King James Bible",
    "c": "C code",
    "dictionary": "The Devil's Dictionary",
    "fortunes": "Quotations",
}
HEADLINES = {
    "first token 0+4096, ms": "First token, 4K",
    "first token 0+131072, ms": "First token, 128K",
    "first token 32768+512, ms": "A turn of 512 after 32K",
    "decode layer 1x131072, µs": "Decode layer, 128K",
    "40 mixed requests and one of 128K, ms": "Mixed traffic",
}


def cost(run: dict) -> str:
    return f"{run['ms']:,.0f} ms, {run['gib']:.1f} GiB"


def longest(tokens: int, limit: int | None) -> str:
    return f"{tokens:,}" + (" or more" if tokens == limit else "")


def by_family(file: str, figures: dict[str, Callable[[dict], str]]) -> str:
    lines = [[f"`{row['shape']}`", *(cell(row) for cell in figures.values())] for row in read(file)]
    return table(["Family", *figures], lines)


def models() -> str:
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
    return by_family("models-h100.json", figures)


def training_steps() -> str:
    def taught(row: dict) -> str:
        return cost(run) if (run := row.get("keysieve_long_with_indexer_loss")) else "refused"

    figures = {
        "Longest sequence, stock": lambda row: longest(row["stock_longest"], row["stock_limit"]),
        "A step at that length, stock": lambda row: cost(row["stock"]),
        "The same, ours": lambda row: cost(row["keysieve"]),
        "65,536 tokens, ours": lambda row: cost(row["keysieve_long"]),
        "With the indexer's loss": taught,
    }
    return by_family("training-h100.json", figures)


def megatron() -> str:
    def cell(run: dict | None) -> str:
        return "out of memory" if run is None else cost(run)

    names = {"keysieve": "keysieve", "cudnn": "cuDNN", "tilelang": "TileLang", "none": "Unfused"}
    rows = read("megatron-h100.json")
    backends = {backend: name for backend, name in names.items() if backend in rows[0]}
    lines = [[f"{int(row['shape']):,}", *(cell(row[one]) for one in backends)] for row in rows]
    return table(["Tokens", *backends.values()], lines)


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
        name = SERVED[row["model"]]
        name = f"{name.removeprefix('DeepSeek-')}, FP8 cache" if row["options"] else name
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


def retrofitted() -> str:
    def line(row: dict) -> list[str]:
        methods = [row[name] for name in ("keysieve", "best", "window")]
        worse = [f"{one['perplexity'] / row['dense']['perplexity'] - 1:+.1%}" for one in methods]
        copied = [f"{one['copied']:.0%}" for one in (row["dense"], *methods)]
        return [TEXTS[row["text"]], f"{row['context']:,}", *worse, f"{methods[0]['mass_kept']:.3f}", ", ".join(copied)]

    headings = ["Text", "Tokens", "Perplexity over dense: keysieve", "The best k keys", "A window with sinks"]
    headings += ["Our mass kept", "Copied: dense, keysieve, best, window"]
    return table(headings, map(line, read("retrofit-h100.json")[1:]))


def dense_model() -> str:
    def line(row: dict) -> list[object]:
        stock = [row.get(side, "") for side in ("stock_eager", "stock_flex")]
        speed = min(filter(None, stock)) / row["keysieve"]
        return [row["shape"], *stock, row["keysieve"], f"**{speed:.2f}×**", row.get("keysieve_sparse_prompt", "")]

    headings = [
        "ms",
        "Stock, eager SDPA",
        "Stock, compiled flex",
        "keysieve",
        "Against the best",
        "With sparse prompts",
    ]
    return table(headings, map(line, read("dense-model-h100.json")))


def tables() -> dict[str, str]:
    return {
        "models": models(),
        "tokens": tokens(),
        "training-steps": training_steps(),
        "megatron": megatron(),
        "retrofitted": retrofitted(),
        "dense-model": dense_model(),
        "serving-gains": serving_gains(),
        "serving": serving(),
        "agreement": agreement(),
    }
