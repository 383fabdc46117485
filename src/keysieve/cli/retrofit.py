"""What `retrofit`, `evaluate` and `trace` do with their arguments."""

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import typer
from accelerate import PartialState
from rich.progress import Progress
from safetensors.torch import save

from keysieve.cli.targets import TRACE_FORMAT
from keysieve.integrations.transformers import add_indexers, load_indexers, save_indexers
from keysieve.integrations.transformers.dense import saved
from keysieve.integrations.transformers.dense.decoder import decoder_of, recipe_of
from keysieve.integrations.transformers.retrofit.evaluate import METHODS, Report, evaluate
from keysieve.integrations.transformers.retrofit.text import Text, read_text
from keysieve.integrations.transformers.retrofit.trace import trace_of
from keysieve.integrations.transformers.retrofit.train import CHECKPOINT, Training
from keysieve.runtime.checks import MAX_KEYS
from keysieve.runtime.files import replacing
from keysieve.testing.outcome import InputError

_CONTEXT_PER_K, _LEAST_CONTEXT = 8, 64
_HELD_OUT_WINDOWS = 2
_READ_PER_WINDOW = 16  # windows of text, among which one is evaluated
_LOSS_LINES = 20


class Inputs(NamedTuple):
    """The arguments that all three share."""

    model: str
    text: Sequence[str]
    column: str
    context: int | None
    device: torch.device
    progress: Progress

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise InputError(f"transformers cannot load {self.model}: {error}") from error

    def context_for(self, k: int) -> int:
        with self._loading():
            config = transformers.AutoConfig.from_pretrained(self.model, trust_remote_code=False).get_text_config()
        most = getattr(config, "max_position_embeddings", None) or MAX_KEYS
        context, least = self.context or min(max(_CONTEXT_PER_K * k, _LEAST_CONTEXT), most), max(k + 2, _LEAST_CONTEXT)
        if least > most:
            raise InputError(f"k is {k:,}, but {self.model} takes only {most:,} tokens; give a smaller --k")
        if not least <= context <= most:
            raise InputError(f"--context is {context:,}; with k = {k:,} this model takes {least:,} to {most:,}")
        return context

    def read(self, least: int, most: int) -> Text:
        with self._loading():
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.model, trust_remote_code=False)
        task = self.progress.add_task("Reading", total=most)
        text = read_text(
            self.text, self.column, tokenizer, least, most, lambda n: self.progress.update(task, completed=n)
        )
        self.progress.remove_task(task)
        return text

    def load(self, processes: int = 1) -> Any:
        """One process spreads a model over the GPUs. Several each hold a whole one."""
        on_gpu = self.device.type == "cuda"
        placed = "auto" if on_gpu and processes == 1 else {"": self.device}
        options = {"dtype": torch.bfloat16 if on_gpu else torch.float32, "device_map": placed}
        transformers.logging.disable_progress_bar()  # which would fight with ours
        task = self.progress.add_task("Loading the model", total=None)
        with self._loading():
            model = transformers.AutoModelForCausalLM.from_pretrained(self.model, trust_remote_code=False, **options)
        self.progress.remove_task(task)
        return model

    def evaluated(self, model: Any, windows: Sequence[torch.Tensor]) -> Report:
        task = self.progress.add_task("Evaluating", total=len(METHODS) * len(windows))
        return evaluate(model, windows, lambda: self.progress.advance(task))


@contextlib.contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from error


def _train(training: Training, layers: int, progress: Progress, says: bool) -> None:
    task = progress.add_task("Starting from the model's projections", total=layers)
    training.begin(lambda: progress.advance(task))
    progress.remove_task(task)
    if training.done and says:
        typer.echo(f"Resuming after step {training.done:,}", err=True)
    task, recent = progress.add_task("Training", total=training.steps, completed=training.done), []
    for loss in training.run():
        recent.append(loss)
        progress.update(task, advance=1, description=f"Training, loss {statistics.mean(recent):.3f}")
        if training.done * _LOSS_LINES % training.steps < _LOSS_LINES:
            line = f"Step {training.done:,} of {training.steps:,}: loss {statistics.mean(recent):.3f}"
            if says:
                progress.console.print(line, highlight=False)
            recent = []
    training.finish()


def run_retrofit(inputs: Inputs, out: Path, k: int, tokens: int, heads: int | None) -> Report | None:
    """Only the first process writes, and reports."""
    if (out / saved.FILE).exists():
        raise InputError(f"--out is {out}, which has indexers already; it takes another folder")
    processes, context = PartialState(cpu=inputs.device.type == "cpu"), inputs.context_for(k)
    inputs = inputs._replace(device=processes.device)
    if not processes.is_main_process:
        inputs.progress.stop()
    text = inputs.read(2 * context, max(tokens, 2 * context) + _HELD_OUT_WINDOWS * context)
    held = context * max(1, min(_HELD_OUT_WINDOWS, len(text.tokens) // context // 8))
    with _as_bad_input():
        model = add_indexers(inputs.load(processes.num_processes), k=k, heads=heads)
    out.mkdir(parents=True, exist_ok=True)
    decoder = decoder_of(model)
    training = Training(decoder, text._replace(tokens=text.tokens[:-held]), tokens, context, out)
    _train(training, len(recipe_of(decoder).layers), inputs.progress, processes.is_main_process)
    if not processes.is_main_process:
        return None
    save_indexers(model, out)
    (out / CHECKPOINT).unlink(missing_ok=True)
    return inputs.evaluated(model, text._replace(tokens=text.tokens[-held:]).spread(_HELD_OUT_WINDOWS, context))


def _loaded(inputs: Inputs, folder: Path) -> Any:
    with _as_bad_input():
        return load_indexers(inputs.load(), folder)


def run_evaluate(inputs: Inputs, folder: Path, windows: int) -> Report:
    with _as_bad_input():
        context = inputs.context_for(saved.read(folder).recipe.k)
    text = inputs.read(context, _READ_PER_WINDOW * windows * context)
    return inputs.evaluated(_loaded(inputs, folder), text.spread(windows, context))


def run_trace(inputs: Inputs, folder: Path, layer: int, queries: int, out: Path) -> int:
    """Returns the keys that it wrote."""
    with _as_bad_input():
        recipe = saved.read(folder).recipe
    if layer not in recipe.layers:
        raise InputError(f"--layer is {layer}; it takes one with an indexer: {', '.join(map(str, recipe.layers))}")
    if queries > (context := inputs.context_for(recipe.k)):
        raise InputError(f"--queries is {queries:,}; it takes at most the context's {context:,}")
    window = inputs.read(context, context).window(0, context)
    tensors, scale = trace_of(_loaded(inputs, folder), window, layer, queries)
    with replacing(out) as draft:
        draft.write_bytes(save(tensors, {"format": TRACE_FORMAT, "scale": repr(scale), "layer": str(layer)}))
    return context
