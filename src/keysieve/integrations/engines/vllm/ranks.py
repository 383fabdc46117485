"""What the ranks that step together tell each other. They must all serve the same stages."""

from typing import TypeVar

import torch.distributed as dist

from keysieve.integrations.engines.plugin import Plugin

Value = TypeVar("Value")


def gather(value: Value) -> list[Value]:
    from vllm.distributed import get_world_group

    world = get_world_group()
    values = [value] * int(world.world_size)
    if len(values) > 1:
        dist.all_gather_object(values, value, group=world.cpu_group)
    return values


def announce() -> None:
    """In the process group's store, since a collective would wait for ever for a rank that lacks the plugin."""
    dist.distributed_c10d._get_default_store().set(f"keysieve/{dist.get_rank()}", "present")


def without_the_plugin() -> list[int]:
    """The executor has waited for every rank to load the model, so each has announced itself by now or never will."""
    from vllm.distributed import get_world_group

    store = dist.distributed_c10d._get_default_store()
    return [rank for rank in get_world_group().ranks if not store.check([f"keysieve/{rank}"])]


def step_back_together(plugin: Plugin) -> None:
    """From each stage that any rank has given up, or was not asked to serve."""
    for rank, (stages, given_up, faulty) in enumerate(gather((plugin.settings.stages, plugin.given_up, plugin.faulty))):
        for stage in sorted(plugin.settings.stages - stages):
            plugin.give_up(stage, f"rank {rank} was not asked to serve it", faulty=False)
        for stage, reason in list(given_up.items()):
            plugin.give_up(stage, f"on rank {rank}, {reason}", stage in faulty)
