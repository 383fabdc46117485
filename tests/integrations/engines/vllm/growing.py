"""vLLM's default cache, which maps its pages as it grows, on a CPU. What is not mapped holds NaN, and must stay so."""

import contextlib
import itertools
from unittest import mock

import torch

from tests.integrations.engines.vllm.scenario import generated

_UNMAPPED, _BYTES, _FREE = 255, 32 << 20, 80 << 30


class _Reservation:
    granularity, device = 4096, torch.device("cpu")

    def __init__(self, size, segment_capacities, **_):
        self._bytes = torch.full((size,), _UNMAPPED, dtype=torch.uint8)
        self._segments, self._sizes = self._bytes.split(segment_capacities), [0] * len(segment_capacities)

    physical_bytes = property(lambda self: sum(self._sizes))

    def full_view(self):
        return self._bytes

    def segment_view(self, index):
        return torch.from_numpy(self._segments[index][: self._sizes[index]].numpy())

    def resize_segments_(self, sizes, zero_new):
        for segment, old, new in zip(self._segments, self._sizes, sizes, strict=True):
            assert (segment[old:] == _UNMAPPED).all()
            segment[old:new] = 0
        self._sizes = list(sizes)

    def release_physical(self):
        self.resize_segments_(self._sizes, True)
        self._bytes.fill_(_UNMAPPED)
        self._sizes = [0] * len(self._sizes)

    def segments_backed_by_one_chunk(self, sizes):
        return itertools.repeat(True, len(sizes))


def _fixed_size(worker):
    worker.available_kv_cache_memory_bytes = worker.requested_memory = worker.init_free_memory = _BYTES
    worker.model_runner.profile_run()
    return _BYTES


def generated_with_a_growing_cache(model, stages, **options):
    """Also the blocks that were mapped before the check, at most during it, and after it."""
    from vllm.v1.worker import extensible_kv_cache, gpu_worker

    from keysieve.integrations.engines.vllm import worker

    check, commit, mapped = worker.check, extensible_kv_cache.ExtensibleKVCache.commit, []

    def checking(*arguments):
        cache = arguments[-1].args[0].model_runner.extensible_kv_cache
        mapped.append(cache.num_committed_blocks)
        with mock.patch.object(cache, "commit", lambda n, **more: (mapped.append(n), commit(cache, n, **more))):
            check(*arguments)

    with contextlib.ExitStack() as patches:
        for owner, name, stand_in in (
            (worker, "check", checking),
            (extensible_kv_cache, "ExtensibleTensor", _Reservation),
            (extensible_kv_cache, "device_memory_info", lambda _: (_FREE, _FREE)),
            (gpu_worker, "measure_kv_cache_blocks", lambda cache, *_, **__: cache.capacity_blocks),
            (gpu_worker, "PeakTracker", lambda _: None),
            (gpu_worker, "granule_size", lambda _: _Reservation.granularity),
            (gpu_worker.Worker, "determine_available_memory", _fixed_size),
            (gpu_worker.Worker, "extensible_kv_cache_unsupported_reason", lambda *_: None),
            (torch.accelerator, "memory_stats", lambda *_: {}),
            (torch.accelerator, "reset_peak_memory_stats", lambda *_: None),
        ):
            patches.enter_context(mock.patch.object(owner, name, stand_in, create=True))  # 0.35 lacks some
        return generated(model, stages, kv_cache_memory_bytes=None, enable_extensible_kv_cache=True, **options), mapped
