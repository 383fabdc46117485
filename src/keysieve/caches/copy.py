"""Copying a cache's entries as they are stored, as an operation. It is plain PyTorch on every device."""

import torch

from keysieve import formats
from keysieve.formats.slots import in_cache
from keysieve.runtime import checks
from keysieve.runtime.backends import in_torch
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Group, Leaf


def _check(args: Arguments) -> None:
    (source_slots, target_slots, _), device = args, args.cache.buffers[0].device
    checks.tensor("source_slots", source_slots, ("tokens",), checks.INTEGERS, device)
    checks.tensor("target_slots", target_slots, source_slots.shape, checks.INTEGERS, device)


def _copy(args: Arguments) -> None:
    """Dropping a pair would wait for the device. So a skipped one repeats one that counts, or else copies 0 to 0."""
    cache, pairs = args.cache, torch.stack([args.source_slots.long(), args.target_slots.long()])
    counts = in_cache(cache.buffers[0], pairs).all(0)
    pairs = torch.where(counts, pairs, (pairs * counts).index_select(1, counts.byte().argmax(0, keepdim=True)))
    pages, places = pairs // cache.page_size, pairs % cache.page_size
    regions = [region for buffer in cache.buffers for region in formats.named(cache.format).stored(buffer)]
    for region, entries in [(region, region[pages[0], places[0]]) for region in regions]:  # regions may overlap
        region[pages[1], places[1]] = entries


def copy_operation(name: str, cache: Group) -> Operation:
    parameters: dict[str, Leaf | Group] = {"source_slots": Array("rows"), "target_slots": Array("rows"), "cache": cache}
    return Operation(name, parameters, _check, in_torch(_copy))
