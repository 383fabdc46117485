"""python -m benchmarks.retrofit MODEL TRAINING_TEXT HELD_OUT_TEXT... [--json FILE]

Times `keysieve retrofit` with its defaults but for k, and then evaluates its indexers on each other text.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import rich
import torch
import transformers
import typer

from benchmarks.timing import require_gpu, write_rows
from keysieve.integrations.transformers import load_indexers
from keysieve.integrations.transformers.retrofit.evaluate import evaluate
from keysieve.integrations.transformers.retrofit.text import read_text

CONTEXTS, WINDOWS = (4096, 8192), 8


def main(
    model: str,
    training_text: Path,
    held_out_texts: list[Path],
    k: int = 512,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the rows here.")] = None,
) -> None:
    require_gpu()
    with tempfile.TemporaryDirectory() as folder:
        command, began = ["retrofit", model, f"--text={training_text}", f"--out={folder}", f"--k={k}"], time.monotonic()
        subprocess.run([sys.executable, "-m", "keysieve", *command], check=True)
        seconds = round(time.monotonic() - began)
        dense = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, device_map="cuda")
        ours, tokenizer = load_indexers(dense, folder), transformers.AutoTokenizer.from_pretrained(model)
    rows: list[dict] = [{"model": model, "k": k, "gpu": torch.cuda.get_device_name(), "seconds": seconds}]
    for context in CONTEXTS:
        for path in held_out_texts:
            text = read_text([str(path)], "text", tokenizer, context, 16 * WINDOWS * context, int)
            report = evaluate(ours, text.spread(WINDOWS, context), int)
            rows[0]["dense_layers"] = report.dense_layers
            rows.append({"text": path.name, "context": context, "windows": report.windows})
            for method, (perplexity, copied, kept) in report.methods.items():
                figures = {"perplexity": perplexity, "copied": copied, "mass_kept": statistics.mean(kept.values())}
                rows[-1][method] = {name: round(figure, 4) for name, figure in figures.items()}
            rich.print(rows[-1])
            if json_file is not None:
                write_rows(json_file, rows)


if __name__ == "__main__":
    typer.run(main)
