"""Prepared launches: what finds one, what does not, and what is still checked on every call."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import keysieve as ks
from benchmarks.traffic import Traffic
from keysieve import reference
from keysieve.runtime import operation
from keysieve.runtime.operation import OPERATIONS
from keysieve.testing.presets import PRESETS
from tests.helpers import assert_same_selection, checked_topk, ints, kernels_of, shuffled_table
from tests.runtime.test_torch import Layer


def signatures():
    return sum(len(one.resolved) for one in OPERATIONS.values())


@pytest.mark.parametrize("model", PRESETS)
def test_rows_requests_and_table_widths_share_one_signature(kernels, model):
    traffic = Traffic(model)
    for counts, capacity in (([1], 1), ([3, 3], 5000), ([40] * 7, 70_000)):
        calls = traffic.step(counts, counts, capacity, ragged=False)
        for call in calls:
            kernels_of(call)
    assert signatures() == len(calls)


def test_one_prepared_launch_serves_other_sizes_strides_and_addresses(device):
    for rows, width, padding in ((1, 300, 0), (3, 77, 5), (2, 1000, 1), (3, 77, 0)):
        checked_topk(torch.randn(rows, width + padding)[:, padding:], 16)
    assert signatures() == 1


def test_both_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(operation, "MAX_SIGNATURES", 4)
    monkeypatch.setattr(operation, "MAX_PLANS", 6)
    for k in range(1, 11):
        for rows in range(1, 5):
            checked_topk(torch.randn(rows, 12), k)
            assert 0 < len(OPERATIONS["topk"].resolved) <= 4
            assert 0 < len(OPERATIONS["topk"].plans) <= 6


SPOILED = {
    "k is a float": {"k": 4.0},
    "page_size is a bool": {"page_size": True},
    "lengths has shape": {"lengths": ints(9, 9, 9)},
    "lengths has dtype": {"lengths": torch.ones(2, device="cpu")},
    "lengths is a list": {"lengths": [9, 9]},
    "lengths is on meta": {"lengths": ints(9, 9).to("meta")},
    "page_table has 1 rows": {"page_table": ints(*range(9))[None]},
    "scores' width": {"scores": torch.zeros(2, 1).expand(2, 2**22 + 1)},
    "out.positions has shape": {"out": ks.Selection(torch.zeros(3, 4).int())},
    "out.positions is a broadcast view": {"out": ks.Selection(torch.zeros(1, 4).int().expand(2, 4))},
    "under which its entries overlap": {"out": ks.Selection(torch.zeros(8).int().as_strided((2, 4), (2, 1)))},
}


@pytest.mark.parametrize("message", SPOILED)
def test_a_good_call_does_not_let_a_bad_one_through(message):
    good = {"scores": torch.randn(2, 9), "k": 4, "lengths": ints(9, 9), "page_table": shuffled_table(2, 9)}
    good |= {"page_size": 1, "out": ks.Selection(torch.zeros(2, 4).int())}
    ks.topk(**good)
    with pytest.raises((TypeError, ValueError), match=message):
        ks.topk(**good | SPOILED[message])


def test_addresses_are_checked_on_every_call(device):
    memory = torch.randn(2, 20)
    ks.topk(memory[:, :16], 4, out=ks.Selection(scores=memory[:, 16:]))
    before = memory.clone()
    for alias in (memory, torch.from_dlpack(memory[1:]).as_strided((1, 20), (20, 1))):
        with pytest.raises(ValueError, match=r"out\.scores shares memory with scores"):
            ks.topk(memory[-len(alias) :, :16], 4, out=ks.Selection(scores=alias[:, 15:19]))
    assert torch.equal(memory, before)


def test_interleaved_entries_are_not_taken_for_overlapping_ones(device):
    scores, out = torch.randn(2, 9), torch.zeros(8, dtype=torch.int32).as_strided((2, 3), (3, 2))
    ks.topk(scores, 3, out=ks.Selection(out))
    assert torch.equal(out, reference.topk(scores, 3).positions)


def test_numpy_integers_and_parameters_are_ordinary_arguments(device):
    scores = torch.randn(2, 40)
    assert_same_selection(ks.topk(torch.nn.Parameter(scores), np.int64(4)), ks.topk(scores, 4))


def test_fake_tensors_are_checked_and_launch_nothing():
    with FakeTensorMode():
        out = ks.Selection(torch.empty(2, 4, dtype=torch.int32))
        assert ks.topk(torch.empty(2, 9), 4, out=out) is out
        assert ks.topk(torch.empty(2, 9, device="cuda"), 4).positions.shape == (2, 4)
        with pytest.raises(ValueError, match=r"out\.positions has shape"):
            ks.topk(torch.empty(3, 9), 4, out=out)
    assert signatures() == 0


def test_the_portable_setting_is_read_on_every_call(hopper, monkeypatch):
    scores = torch.randn(1, 100_000)
    assert ks.explain(ks.topk, scores, 8).backend == "sm90"
    monkeypatch.setenv("KEYSIEVE_PORTABLE", "1")
    assert ks.explain(ks.topk, scores, 8).declined == {"sm90": "KEYSIEVE_PORTABLE is set"}


@pytest.mark.parametrize("name", [name for name, one in OPERATIONS.items() if one.operator])
@pytest.mark.slow
def test_each_operator_passes_opcheck(real_device, monkeypatch, name):
    layer, target, calls = Layer(), OPERATIONS[name], []
    run = target.run
    with monkeypatch.context() as patch:
        patch.setattr(target, "run", lambda *given, **more: (calls.append(given), run(*given, **more)))
        inputs = layer.inputs(2)
        layer(*inputs), layer.through_adapters(*inputs)
    allclose = torch.allclose  # opcheck finds mutations with it, but it has no e4m3
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    results = torch.library.opcheck(target.operator, target.signature.flatten(calls[0]))
    assert list(results.values()) == ["SUCCESS"] * 4


def training_calls(dtype):
    """One for each `Differentiable`."""
    q, keys, index = (torch.randn(3, heads, 512, dtype=dtype, requires_grad=True) for heads in (2, 1, 1))
    batch, slots, parts = ks.Batch(ints(2, 0, 1)[None], ints(3)), ints(0, 2, -1).repeat(3, 1), torch.randn(2, 3, 2, 8)
    yield lambda: ks.merge_states(parts.requires_grad_(), torch.randn(2, 3, 2, requires_grad=True)).out
    for cache in (ks.LatentCache(keys), ks.KVCache(keys[..., None, :16], index[..., None, :16])):
        own, student = q[..., : cache.dim], (q[..., :8], q[..., 0], ks.IndexCache(index[..., :8]))
        yield partial(lambda *given: ks.sparse_attention(*given, scale=0.1, sinks=q[0, :, 0]).out, own, cache, slots)
        yield partial(lambda *given: ks.paged_attention(*given, scale=0.1).out, own, cache, batch)
        yield partial(ks.indexer_loss, *student, own, cache, batch, slots, scale=0.1)


class OurOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "keysieve":
            self.calls[operator] = arguments
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("number", range(7))
@pytest.mark.slow
def test_each_training_operator_passes_opcheck(real_device, number):
    calls = list(training_calls(torch.float32 if real_device == "reference" else torch.bfloat16))
    assert len(calls) == sum(one.explain_backward is not None for one in OPERATIONS.values())
    with OurOperators() as seen:
        calls[number]().sum().backward()
    assert [operator.name().rpartition("_")[2] for operator in seen.calls] == ["forward", "backward"]
    for (operator, arguments), keeps in zip(seen.calls.items(), (True, False), strict=True):
        leaves = tree_map_only(torch.Tensor, partial(as_leaf, keeps), arguments)
        assert list(torch.library.opcheck(operator, leaves).values()) == ["SUCCESS"] * 4


def as_leaf(keeps_gradient, tensor):
    return tensor.detach().clone().requires_grad_(keeps_gradient and tensor.requires_grad)
