"""Gives SmolLM2-135M indexers, measures what they keep on another kind of text, and generates with them.

    python examples/retrofit.py

It downloads the model, and takes about six minutes on two CPU cores. Each token attends to 128 of up to 1,024 keys.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer

from keysieve.integrations.transformers import load_indexers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def keysieve(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "keysieve", *map(str, arguments)], check=True)


with tempfile.TemporaryDirectory() as folder:
    manual, indexers = Path(folder, "manual.txt"), Path(folder, "indexers")
    manual.write_text("\n".join(topics.values()), "utf-8")  # Python's language reference
    keysieve("retrofit", NAME, "--text", manual, "--out", indexers, "--k", 128, "--tokens", 20_000)
    keysieve("evaluate", NAME, indexers, "--text", argparse.__file__, "--windows", 1)  # source code
    model = load_indexers(AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), indexers)

tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = f"The password is 'marmalade-71'.\n\n{topics['for']}\n\nAs I said at the start, the password is"
inputs = tokenizer(prompt, return_tensors="pt")
answer = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
print(f"After {inputs['input_ids'].shape[1]} tokens: the password is{tokenizer.decode(answer)}")
