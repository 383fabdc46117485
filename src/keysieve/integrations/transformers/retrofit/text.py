"""From files, folders and hub data sets to tokens, and from those to windows."""

import collections
import glob
import mimetypes
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import torch
from torch import Tensor

from keysieve.testing.outcome import InputError

_TABLES = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet"}
_NOT_IN_FOLDERS = (".json", ".csv", ".tsv")  # which there seldom hold documents
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_MORE_TEXT = {".md", ".mdx", ".rst", ".adoc", ".tex", ".go", ".rs", ".ts", ".toml", ".yaml", ".yml"}
_MOST_CHARACTERS_OF_A_TOKEN = 16  # on average
_CHARACTERS_AT_ONCE = 1 << 20


class Text(NamedTuple):
    """Documents end to end, and the tokens with which the tokenizer starts a sequence."""

    tokens: Tensor
    start: Tensor

    def window(self, place: float, length: int) -> Tensor:
        """`place` runs from 0 for the first window to 1 for the last."""
        own = length - len(self.start)
        return torch.cat([self.start, self.tokens[round(place * (len(self.tokens) - own)) :][:own]]).long()

    def spread(self, count: int, length: int) -> list[Tensor]:
        """At most `count` windows, which do not overlap."""
        count = min(count, len(self.tokens) // length)
        return [self.window(number / max(count - 1, 1), length) for number in range(count)]


def with_repeat(window: Tensor, first: int, second: int, length: int, rng: random.Random) -> Tensor:
    """The passage at `first` is shuffled and comes again at `second`, where only looking back can predict it."""
    window, passage = window.clone(), window[first : first + length][rng.sample(range(length), length)]
    window[first : first + length] = window[second : second + length] = passage
    return window


def _kind(path: Path) -> str:
    """Its suffix, before that of any compression."""
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower()


def _is_text(path: Path) -> bool:
    kind = _kind(path)
    is_known = kind in _TABLES or kind in _MORE_TEXT or (mimetypes.guess_type(f"a{kind}")[0] or "").startswith("text/")
    return is_known and kind not in _NOT_IN_FOLDERS


def _files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    shown = [path for path in source.rglob("*") if not any(part[0] == "." for part in path.relative_to(source).parts)]
    if not (files := sorted(path for path in shown if path.is_file() and _is_text(path))):
        raise InputError(f"--text is {source}, a folder with no text, JSON Lines or Parquet files")
    return files


def _rows(source: Path | str) -> Any:
    if isinstance(source, str):
        repository, _, subset = source.partition(":")
        splits = datasets.load_dataset(repository, subset or None, streaming=True)
        return splits["train" if "train" in splits else next(iter(splits))]
    builder = _TABLES.get(_kind(source), "text")
    options: dict[str, str] = {"sample_by": "document", "encoding": "utf-8-sig"} if builder == "text" else {}
    pattern = glob.escape(str(source.absolute()))
    return datasets.load_dataset(builder, data_files=pattern, split="train", streaming=True, **options)


def _documents(source: Path | str, column: str) -> Iterator[str]:
    if isinstance(source, Path) and _kind(source) not in _TABLES:
        column = "text"
    try:
        for row in _rows(source) if isinstance(source, str) or source.stat().st_size else ():
            if column not in row or not isinstance(row[column], str | None):
                raise InputError(f"{source} has no column {column!r} of text; --column takes one of {list(row)}")
            if row[column]:
                yield row[column].replace("\r\n", "\n")
    except InputError:
        raise
    except Exception as error:  # datasets passes on those of pyarrow, pandas and the hub
        what = "is no file or folder, and as a hub data set it " * isinstance(source, str)
        raise InputError(f"{source} {what}cannot be read: {error}") from error


def _in_turn(sources: Sequence[str], column: str) -> Iterator[str]:
    """A document from each source in turn. A folder's files are shuffled, so that any first part stands for all."""

    def of_source(source: str) -> Iterator[str]:
        files: list[Any] = _files(Path(source)) if Path(source).exists() else [source]
        random.Random(0).shuffle(files)
        for one in files:
            yield from _documents(one, column)

    waiting = collections.deque(map(of_source, sources))
    while waiting:
        if (document := next(source := waiting.popleft(), None)) is not None:
            waiting.append(source)
            yield document


def read_text(
    sources: Sequence[str], column: str, tokenizer: Any, least: int, most: int, progress: Callable[[int], object]
) -> Text:
    """Stops at `most` tokens. `progress` is told how many there are so far."""
    parts, count, end = [], 0, [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    for document in _in_turn(sources, column):
        for first in range(0, len(document), _CHARACTERS_AT_ONCE):
            room = min(_CHARACTERS_AT_ONCE, (most - count) * _MOST_CHARACTERS_OF_A_TOKEN)
            tokens = tokenizer(document[first : first + room], **options)["input_ids"]
            parts.append(torch.tensor(tokens + end * (first + room >= len(document)), dtype=torch.int32))
            progress(min(count := count + len(parts[-1]), most))
            if count >= most:
                break
        if count >= most:
            break
    if count < least:
        raise InputError(f"--text has {count:,} tokens, and this --context takes at least {least:,}")
    start = [one for one in tokenizer("a")["input_ids"][:1] if one == tokenizer.bos_token_id]
    return Text(torch.cat(parts)[:most], torch.tensor(start, dtype=torch.int32))
