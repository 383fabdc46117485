"""Selections as a column of a batch: int32 [sequences, tokens, layers, ..., k]. One sequence's lacks the first axis.

The layers are those that have a selection, in order. Positions count a sequence's own real tokens, so a column is
sliced, shuffled, padded and packed as its tokens are.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from keysieve.integrations.transformers.replayed import UNRECORDED
from keysieve.runtime import checks

COLUMN = "selections"


def split_selections(selections: Mapping[int, Tensor] | Tensor, attention_mask: Tensor) -> list[Tensor]:
    """Each sequence's selections without its padding, from a record or a column.

    Args:
        attention_mask: [sequences, tokens], of the prompts and what was generated. A record may lack the last token,
            which `generate` never runs. That one will select for itself.
    """
    real = _real(attention_mask)
    if isinstance(selections, Mapping):
        layers = [checks.is_tensor(f"selections[{layer}]", selections[layer]) for layer in sorted(selections)]
        if not layers:
            raise ValueError("selections is empty; it takes a record of a call")
        layers = [one.to(layers[0].device) for one in _with_one_k(layers)]
        selections = torch.stack(layers, 2)
    checks.is_tensor("selections", selections)
    if selections.dim() < 4 or len(selections) != len(real) or selections.shape[1] < real.shape[1] - 1:
        got, takes = list(selections.shape[:2]), list(real.shape)
        raise ValueError(
            f"selections has {got} sequences and tokens; it takes attention_mask's {takes}, or one token fewer"
        )
    whole = [_with_tokens(one[: real.shape[1]], real.shape[1]) for one in selections]
    return [one[own.to(one.device)] for one, own in zip(whole, real, strict=True)]


def pad_selections(sequences: Sequence[Any], attention_mask: Tensor) -> Tensor:
    """The column for a batch with this mask. The real tokens of its lines take the sequences' selections in turn."""
    real, packed = _real(attention_mask), pack_selections(sequences)[0]
    lengths, wanted = [len(one) for one in sequences], real.sum(1).tolist()
    if lengths != wanted and not (len(lengths) > len(wanted) and sum(lengths) == sum(wanted)):
        raise ValueError(f"the sequences have selections for {lengths} tokens; it takes attention_mask's {wanted}")
    column = packed.new_full((*real.shape, *packed.shape[1:]), -1)
    column[real.to(column.device)] = packed
    return column


def pack_selections(sequences: Sequence[Any]) -> Tensor:
    """The column for one line, in which the sequences lie end to end. Each is a tensor, an array or nested lists."""
    rows = [torch.as_tensor(one) for one in sequences]
    shapes = {one.shape[1:-1] if one.dim() > 2 else None for one in rows}
    if len(shapes) != 1 or None in shapes:
        got = [list(one.shape) for one in rows]
        raise ValueError(f"the sequences' selections have shapes {got}; it takes [tokens, layers, ..., k] of one model")
    for one in rows:
        checks.dtype("a sequence's selections", one.dtype, checks.INTEGERS)
    return torch.cat(_with_one_k(rows))[None].int()


def _real(attention_mask: Tensor) -> Tensor:
    checks.shape_of("attention_mask", attention_mask, ("sequences", "tokens"))
    return attention_mask != 0


def _with_one_k(selections: Sequence[Tensor]) -> list[Tensor]:
    k = max(one.shape[-1] for one in selections)
    return [pad(one, (0, k - one.shape[-1]), value=-1) for one in selections]


def _with_tokens(sequence: Tensor, tokens: int) -> Tensor:
    return torch.cat([sequence, sequence.new_full((tokens - len(sequence), *sequence.shape[1:]), UNRECORDED)])


class Collator:
    """Lines up a data set's column with what another collator makes of the rest, be that padded or packed.

    A trainer may have added a last token to an example. If it `keeps_starts`, it may also have cut off its end.
    """

    def __init__(self, collator: Any, keeps_starts: bool) -> None:
        self._collator, self._keeps_starts = collator, keeps_starts

    def __call__(self, examples: Sequence[Any]) -> Any:
        if not all(isinstance(one, Mapping) and COLUMN in one for one in examples):
            return self._collator(examples)
        if not all("input_ids" in one for one in examples):
            raise ValueError(
                f"the examples have {COLUMN} but no input_ids; keysieve lines the first up with the second"
            )
        sequences = [self._own(one) for one in examples]
        batch = self._collator([{name: one[name] for name in one if name != COLUMN} for one in examples])
        mask = batch.get("attention_mask")
        if mask is None:  # any padding follows the tokens, as a sequence of its own
            lines, width = batch["input_ids"].shape
            sequences = [pack_selections(sequences)[0]] if lines == 1 else sequences
            sequences, mask = [_with_tokens(one, max(width, len(one))) for one in sequences], torch.ones(lines, width)
        batch[COLUMN] = pad_selections(sequences, mask)
        return batch

    def _own(self, example: Mapping[str, Any]) -> Tensor:
        own, tokens = torch.as_tensor(example[COLUMN]), len(example["input_ids"])
        if len(own) < tokens - 1 or (len(own) > tokens and not self._keeps_starts):
            raise ValueError(f"an example has {COLUMN} for {len(own)} tokens; it takes its {tokens}, or one fewer")
        own = _with_tokens(own[:tokens], tokens)
        mask = example.get("attention_mask")
        return own if mask is None else own[torch.as_tensor(mask)[:tokens] != 0]
