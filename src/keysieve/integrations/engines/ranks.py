"""What the ranks that step together tell each other. They must all serve the same stages."""

from typing import Any, TypeVar

import torch.distributed as dist

from keysieve.integrations.engines.plugin import Plugin

Value = TypeVar("Value")


class Ranks:
    """Of an engine's world group. Make it before the model loads.

    It signs in at the process group's store, since a collective would wait for ever for a rank without the plugin.
    """

    def __init__(self, world: Any) -> None:
        self._world, self._store = world, dist.distributed_c10d._get_default_store()
        self._store.set(f"keysieve/{world.rank}", "present")

    def without_the_plugin(self) -> list[int]:
        """The engine waits for every rank as it sizes its cache. By then, each has signed in or never will."""
        return [rank for rank in self._world.ranks if not self._store.check([f"keysieve/{rank}"])]

    def gather(self, value: Value) -> list[Value]:
        values = [value] * len(self._world.ranks)
        if len(values) > 1:
            dist.all_gather_object(values, value, group=self._world.cpu_group)
        return values

    def step_back_together(self, plugin: Plugin) -> None:
        """From each stage that any rank has given up, or was not asked to serve."""
        if absent := self.without_the_plugin():
            plugin.give_up_all(f"rank {absent[0]} runs without the plugin")
            return
        states = self.gather((plugin.settings.stages, dict(plugin.given_up), plugin.faulty))
        for rank, (stages, given_up, faulty) in enumerate(states):
            for stage in sorted(plugin.settings.stages - stages):
                plugin.give_up(stage, f"rank {rank} was not asked to serve it", faulty=False)
            for stage, reason in given_up.items():
                plugin.give_up(stage, f"on rank {rank}, {reason}", stage in faulty)
