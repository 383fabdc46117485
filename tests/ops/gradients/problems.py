"""Comparing our gradients with those that autograd finds in the fp64 reference."""

import torch

from keysieve.kernels.common.tiles import Room
from keysieve.kernels.portable.attention_bwd import fixed_point
from tests.helpers import relative_error, withhold

# Against fp64 on the same values. The first is for bf16, to which a result and then its gradients are rounded.
TOLERANCE, FP32_TOLERANCE = 6e-3, 1e-5
KERNELS = "sm90", "sm90 by list", "sm90 by range", "portable by block", "portable by tile", "portable"


def randoms(device, **shapes):
    """In the most exact dtype that the device takes."""
    dtype = torch.float32 if device == "reference" else torch.bfloat16
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def odd_slots(rows, k, count):
    """With padding, a slot outside the cache, a repeat, and a row that has no key."""
    slots = torch.randint(count, (rows, k), dtype=torch.int32)
    slots[0, 1], slots[0, -2:], slots[1], slots[2, 0], slots[2, 1] = count, -1, -1, 3, 3
    return slots


def in_passes_of(rows, monkeypatch):
    monkeypatch.setattr(fixed_point, "Room", lambda *sizes: Room(*sizes[:3], rows))


def gradients_of(function, inputs, d_results=None):
    """The results, the gradients that they were given, and those of `inputs`."""
    leaves = {name: value.detach().requires_grad_() for name, value in inputs.items()}
    results = function(**leaves)
    d_results = d_results or [torch.randn(result.shape).bfloat16() for result in results]
    given = [d.to(result) for d, result in zip(d_results, results, strict=True)]
    found = torch.autograd.grad(list(results), list(leaves.values()), given, materialize_grads=True)
    return results, d_results, dict(zip(leaves, found, strict=True))


def assert_same_gradients(ours, definition, inputs):
    """`definition` runs on the CPU, where a cache may be fp32. Returns both sides' results."""
    got, d_results, found = gradients_of(ours, inputs)
    with torch.device("cpu"):
        wanted, _, exact = gradients_of(
            definition, {name: one.cpu().float() for name, one in inputs.items()}, d_results
        )
    for name, value in inputs.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape)
        tolerance = FP32_TOLERANCE if all(one.dtype == torch.float32 for one in inputs.values()) else TOLERANCE
        assert relative_error(found[name].cpu(), exact[name]) < tolerance, name
    return got, wanted


def assert_as_in_torch(monkeypatch, attend, inputs):
    """For a test that is `on_the_kernels`."""
    _, d_results, got = gradients_of(attend, inputs)
    withhold(monkeypatch, *KERNELS)
    wanted = gradients_of(attend, inputs, d_results)[2]
    for name in inputs:
        assert relative_error(got[name], wanted[name]) < TOLERANCE, name


def by_rows(one_row, rows):
    return [torch.stack(parts) for parts in zip(*map(one_row, range(rows)), strict=True)]
