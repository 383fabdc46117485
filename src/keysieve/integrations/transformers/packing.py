"""Several sequences in one line of the input, which transformers recognises by their `position_ids`."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from keysieve.errors import UnsupportedValue
from keysieve.integrations.transformers.step import Packing, expect, in_graph

RESTART = "position_ids restart, which marks packed sequences"


class PackedCache(DynamicCache):  # type: ignore[misc]
    """What a packed call returns for a cache. It is empty, and no call takes it."""


def _starts(ids: Tensor, real: Tensor | None, skips_too: bool) -> Tensor:
    """[batch, tokens], where `ids` do not rise from the real token before, or with `skips_too` not by one."""
    if real is None:
        return torch.nn.functional.pad(ids.diff() != 1 if skips_too else ids.diff() <= 0, (1, 0))
    column = torch.arange(real.shape[1], device=real.device)
    earlier = torch.nn.functional.pad(column.where(real, -1).cummax(1).values, (1, -1), value=-1)
    return real & (earlier >= 0) & (ids <= ids.gather(1, earlier.clamp(min=0)))


def find_packing(
    arguments: dict[str, Any], inputs: Tensor, was_given_cache: bool, makes_cache: bool, is_training: bool
) -> Packing | None:
    """None if each line is one sequence. It waits for the device.

    The stock models look for packing only where there is neither a mask nor a cache, and otherwise let the sequences
    attend to each other. We keep to their rule there. Elsewhere a restart still begins a sequence, but for a call that
    fills a cache outside training, which holds one sequence in each line.
    """
    ids, mask, bounds = (arguments.get(name) for name in ("position_ids", "attention_mask", "cu_seq_lens_q"))
    if ids is not None and ids.dim() == 3:  # three lines are an image's time, height and width, after any of the text's
        ids = None if len(ids) == 3 else ids[0]
    if bounds is not None and (ids is None or was_given_cache):
        takes = "keysieve takes those with position_ids, and no cache"
        raise UnsupportedValue(f"cu_seq_lens_q is given, which marks packed sequences; {takes}")
    if ids is None or ((was_given_cache or makes_cache) and not is_training and bounds is None):
        return None
    shape = inputs.shape[:2]
    if ids.dim() != 2 or ids.shape[1] != shape[1] or len(ids) not in (1, len(inputs)):
        raise ValueError(f"position_ids has shape {list(ids.shape)}; it takes {list(shape)}")
    if mask is not None and (len(mask) != len(inputs) or mask.shape[1] < shape[1]):
        return None  # which `step_of` refuses
    real = None if mask is None else (mask[:, : shape[1]] != 0).to(inputs.device)
    starts = _starts(ids.to(inputs.device).expand(shape), real, skips_too=not (was_given_cache or makes_cache))
    if was_given_cache or (bounds is None and not is_training and in_graph(inputs)):
        expect(~starts, f"{RESTART}; with a cache or in a graph, keysieve takes one sequence in each row")
        return None
    starts[:, :1] = True
    sequences, real = starts.flatten().cumsum(0) - 1, torch.ones_like(starts) if real is None else real
    lengths = sequences.new_zeros(int(starts.sum())).index_add_(0, sequences, real.flatten().long()).tolist()
    # TRL pads the bounds with empty sequences.
    if bounds is not None and [one for one in bounds.diff().tolist() if one] != [one for one in lengths if one]:
        raise UnsupportedValue("cu_seq_lens_q and position_ids mark other packed sequences; keysieve takes the same")
    return None if len(lengths) == len(inputs) else Packing(sequences.view(shape), lengths)
