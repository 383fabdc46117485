"""Teaching a frozen model's indexers. Each learns while its layer runs, so no layer's activations outlive it."""

import copy
import dataclasses
import hashlib
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast, reduce
from torch import Tensor

from keysieve.integrations.transformers.dense.adding import attach, detach
from keysieve.integrations.transformers.dense.decoder import Visit, recipe_of, watching
from keysieve.integrations.transformers.dense.saved import samples_of
from keysieve.integrations.transformers.retrofit.start import Start, start_of
from keysieve.integrations.transformers.retrofit.teacher import Teacher, divergences, with_teachers
from keysieve.integrations.transformers.retrofit.text import Text, with_repeat
from keysieve.runtime.files import replacing
from keysieve.runtime.sizes import ceil_div
from keysieve.testing.outcome import InputError

CHECKPOINT = "unfinished.pt"
CHECKPOINT_SECONDS = 60
_ROWS = 256  # of a window, that teach. Neighbours would say much the same.
_START_WINDOWS, _START_TOKENS_PER_INPUT = 4, 8
_RATE = 0.3  # over the hidden size, for the keys' weights
_QUERY_RATE, _BIAS_RATE, _WARM_UP_STEPS = 0.3, 10, 3
_REPEATS_EVERY, _REPEATS = 5, 4  # One window in five gets passages that repeat, since few texts test copying.
_LEAST_KEPT, _MOST_DENSE = 0.8, 0.1  # of the mass, in a layer's best k keys; of the layers


class Training:
    """Of the indexers of `decoder`, for `tokens` of `text` in all processes. Each process takes a window a step."""

    def __init__(self, decoder: Any, text: Text, tokens: int, context: int, folder: Path) -> None:
        self._decoder, self._text, self._context, self._path = decoder, text, context, folder / CHECKPOINT
        self._recipe, self._processes = recipe_of(decoder), PartialState()
        self.steps, self.done = ceil_div(tokens, context * self._processes.num_processes), 0
        self.starts: dict[int, Start] = {}
        digest = hashlib.sha256(text.tokens.numpy().data)
        for sample in samples_of(decoder).values():
            digest.update(sample.bfloat16().float().numpy().data)
        self._settings = f"{self._recipe} {tokens} {context} {self._processes.num_processes} {digest.hexdigest()}"

    def _window(self, name: str, number: int) -> Tensor:
        """It depends on nothing else, so a run that resumes goes on as it would have."""
        rng, context = random.Random(f"{name} {number}"), self._context
        window, length = self._text.window(rng.random(), context), context // 32
        for repeat in range(_REPEATS) if number % _REPEATS_EVERY == _REPEATS_EVERY - 1 else ():
            first = rng.randrange(1, context // 2 - length + 1)
            window = with_repeat(window, first, context - (3 * repeat + 1) * length, length, rng)
        return window

    def _run(self, windows: list[Tensor], use: Callable[[Visit, list[Teacher]], None], layers: Any) -> None:
        with watching(self._decoder, layers, lambda visit: with_teachers(visit, lambda each: use(visit, each))):
            self._decoder(input_ids=torch.stack(windows).to(self._decoder.device), use_cache=False)

    def begin(self, progress: Callable[[], object]) -> None:
        """Resumes, or starts each indexer from its layer. `progress` is called for each of those."""
        earlier = self._checkpoint()

        def start(visit: Visit, teachers: list[Teacher]) -> None:
            self.starts[visit.layer] = start_of(visit, teachers, self._recipe)
            progress()

        if earlier is None:
            count = ceil_div(_START_TOKENS_PER_INPUT * self._decoder.config.hidden_size, self._context)
            windows = [self._window("start", _REPEATS_EVERY - 1 + n) for n in range(max(_START_WINDOWS, count))]
            self._run(windows, start, self._recipe.layers)
            self._agree()
            for layer in self._too_diffuse():
                del self.starts[layer]
        else:
            self._resume(earlier)
        self._optimizer = torch.optim.Adam(self._groups(), betas=(0.9, 0.95))
        if earlier is not None:
            self._optimizer.load_state_dict(earlier["optimizer"])

    def _agree(self) -> None:
        for layer, start in self.starts.items():
            kept = start.mean.new_tensor(start.most_kept)
            broadcast([*start.indexer.state_dict().values(), start.mean, start.spread, kept])
            self.starts[layer] = start._replace(most_kept=float(kept))

    def _too_diffuse(self) -> list[int]:
        worst = sorted(self.starts, key=lambda layer: self.starts[layer].most_kept)
        return [one for one in worst[: int(_MOST_DENSE * len(worst))] if self.starts[one].most_kept < _LEAST_KEPT]

    def _groups(self) -> Iterator[dict[str, Any]]:
        """Each part moves in proportion to its size."""
        for start in self.starts.values():
            indexer, rate = start.indexer, _RATE / len(start.mean)
            temperature = float(indexer.weights_proj.bias.detach().mean())
            for linear, size in ((indexer.wk, 1), (indexer.wq, _QUERY_RATE), (indexer.weights_proj, temperature)):
                yield {"params": [linear.weight], "peak": rate * size}
                yield {"params": [linear.bias], "peak": rate * size * _BIAS_RATE}

    def run(self) -> Iterator[float]:
        """Yields each step's mean loss over the layers."""
        saved = time.monotonic()
        while self.done < self.steps:
            loss = self._step()
            self.done += 1
            if self._processes.is_main_process and time.monotonic() - saved >= CHECKPOINT_SECONDS:
                self._save()
                saved = time.monotonic()
            yield loss

    def _step(self) -> float:
        number, losses = self.done * self._processes.num_processes + self._processes.process_index, []
        ranks = range(self._recipe.k, self._context)
        rows = torch.tensor(
            sorted(random.Random(number).sample(ranks, min(_ROWS, len(ranks)))), device=self._decoder.device
        )

        def teach(visit: Visit, teachers: list[Teacher]) -> None:
            (teacher,), start = teachers, self.starts[visit.layer]
            inputs = start.inputs(teacher.hidden)
            for some in teacher.runs(rows, self._recipe.heads):
                with torch.enable_grad():
                    scores = start.indexer.scores(inputs, teacher.cos, teacher.sin, some)
                    loss = divergences(teacher.logits(some), scores, some, self._recipe).sum() / len(rows)
                loss.backward()
                losses.append(loss.detach().to(self._decoder.device))

        self._run([self._window("step", number)], teach, self.starts)
        loss = reduce(torch.stack(losses).sum() / len(self.starts), "mean")
        if not loss.isfinite():
            raise InputError(f"the loss is {float(loss)} in step {self.done + 1}: the model's activations overflow")
        share = min((self.done + 1) / _WARM_UP_STEPS, 1 - self.done / self.steps)
        for group in self._optimizer.param_groups:
            group["lr"] = share * group["peak"]
            for weight in group["params"] if self._processes.num_processes > 1 else ():
                weight.grad = reduce(weight.grad, "mean")
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(loss)

    def _save(self) -> None:
        starts = {layer: (start.indexer.state_dict(), *start[1:]) for layer, start in self.starts.items()}
        state = {"settings": self._settings, "done": self.done, "starts": starts}
        with replacing(self._path) as draft:
            torch.save(state | {"optimizer": self._optimizer.state_dict()}, draft)

    def _checkpoint(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        try:
            state: dict[str, Any] = torch.load(self._path, map_location="cpu", weights_only=True)
            settings = state["settings"]
        except Exception as error:
            raise InputError(f"{self._path} is damaged; delete it to start again") from error
        if settings != self._settings:
            takes = "repeat its command, or delete it to start again"
            raise InputError(f"{self._path} is from a run with another model, text or settings; {takes}")
        return state

    def _resume(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        for layer, (weights, mean, spread, kept) in state["starts"].items():
            indexer = copy.deepcopy(self._decoder.layers[layer].self_attn.indexer).float()
            indexer.load_state_dict(weights)
            self.starts[layer] = Start(
                indexer, mean.to(indexer.columns.device), spread.to(indexer.columns.device), kept
            )

    def finish(self) -> None:
        """Puts what was learned into the model. Layers that are left dense lose their indexers."""
        indexers = {layer: self._decoder.layers[layer].self_attn.indexer for layer in self.starts}
        recipe = dataclasses.replace(self._recipe, layers=tuple(indexers))
        for layer, indexer in indexers.items():
            indexer.load_state_dict(self.starts[layer].folded())
            indexer.recipe = recipe
        detach(self._decoder)
        attach(self._decoder, recipe, indexers)
