"""The rows in results/, how each stands against its peers, and the form of their tables."""

import json
from collections.abc import Iterable
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
PEERS = {
    "sglang": "SGLang",
    "deepselect": "DeepSelect",
    "vllm": "vLLM",
    "torch": "torch.topk",
    "deepgemm+sglang": "DeepGEMM + SGLang",
    "flashmla": "FlashMLA",
    "flash_attention": "FlashAttention-3",
    "flashinfer": "FlashInfer",
    "deepgemm+sglang+flash_attention": "DeepGEMM + SGLang + FlashAttention-3",
    "deepgemm+sglang+flashmla": "DeepGEMM + SGLang + FlashMLA",
    "sglang_one_split": "SGLang",
    "torch_sdpa": "torch SDPA",
    "flash_linear_attention": "flash-linear-attention",
    "cudnn": "cuDNN",
    "cudnn_deterministic": "cuDNN",
    "peer": "Peer",
}
# The other suites in which an operation has a peer, and how to tell their shapes apart.
FURTHER_SUITES = {
    "attention": {"attention-fp8": "", "attention-overlap": "", "attention-v4": ""},
    "gqa": {"gqa-fp8": ", FP8"},
    "blocks": {"blocks-fp8": ", FP8"},
    "topk": {"topk-lengths": ", 1M wide"},
    "indexer": {"indexer-trace": ", trace"},
}


def read(name: str) -> list[dict]:
    return json.loads((RESULTS / name).read_text())


def rows_of(suite: str) -> list[dict]:
    """The suite's rows, with the times of any peers that were recorded separately."""
    recorded = {row["shape"]: row for row in read("peers-h100.json") if row["suite"] == suite}
    return [recorded.get(row["shape"], {}) | row for row in read("h100.json") if row["suite"] == suite]


def beside_peers(suite: str) -> list[dict]:
    return [row for row in rows_of(suite) if PEERS.keys() & row.keys()]


def compared(operation: str) -> list[dict]:
    """Every row in which the operation was timed against a peer in a graph."""
    suites = {operation: ""} | FURTHER_SUITES.get(operation, {})
    return [row | {"shape": row["shape"] + suffix} for suite, suffix in suites.items() for row in beside_peers(suite)]


def best_peer(row: dict) -> str:
    return min(PEERS.keys() & row.keys(), key=lambda peer: (row[peer], peer))


def speed(row: dict) -> float:
    return row[best_peer(row)] / row["keysieve"]


def table(headings: Iterable[str], lines: Iterable[Iterable[object]]) -> str:
    cells = [[f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in line] for line in lines]
    headings = list(headings)
    rule = ["---"] + ["---:"] * (len(headings) - 1)
    return "\n".join(f"| {' | '.join(line)} |" for line in [headings, rule, *cells])
