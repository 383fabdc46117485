"""`merge_states`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import keysieve as ks


@settings(max_examples=25)
@given(sizes=st.lists(st.integers(0, 4), min_size=1, max_size=40), seed=st.integers(0, 999), sink=st.booleans())
def test_merging_any_partition_gives_the_whole_softmax(device, sizes, seed, sink):
    torch.manual_seed(seed)
    logits = torch.randn(2, 3, sum(sizes) + 1).double() * 10 + (seed % 3 - 1) * 100
    values, sinks = torch.randn(sum(sizes) + 1, 5).double(), logits[0, :, 0].float() if sink else None
    parts = list(zip(logits.split([*sizes, 1], -1), values.split([*sizes, 1]), strict=True))
    outs = torch.stack([part.softmax(-1) @ part_values for part, part_values in parts]).float()
    lses = torch.stack([part.logsumexp(-1) for part, _ in parts]).float()
    out, lse = ks.merge_states(outs, lses, sinks=sinks)
    whole = logits.logsumexp(-1).logaddexp(sinks.double()) if sink else logits.logsumexp(-1)
    # An fp32 lse near 100 is known to 2**-17, and that is the weights' relative error.
    torch.testing.assert_close(out.double(), (logits - whole[..., None]).exp() @ values, rtol=0, atol=2**-14)
    torch.testing.assert_close(lse, whole.float())


def test_either_infinity_marks_an_empty_part(device):
    outs = torch.tensor([math.nan, 3.0, math.inf]).view(3, 1, 1, 1).expand(3, 2, 1, 4)
    lses = torch.tensor([[math.inf, math.inf], [0.5, -math.inf], [-math.inf, -math.inf]])[..., None]
    out, lse = ks.merge_states(outs, lses)
    assert out[:, 0].tolist() == [[3.0] * 4, [0.0] * 4]
    assert lse.tolist() == [[0.5], [-math.inf]]


def test_no_parts_leave_the_sink(device):
    out, lse = ks.merge_states(torch.empty(0, 1, 2, 4), torch.empty(0, 1, 2), sinks=torch.tensor([2.0, -math.inf]))
    assert not out.any()
    assert lse.tolist() == [[2.0, -math.inf]]


def test_base_two_parts_give_a_natural_lse(device):
    outs, lses = torch.tensor([1.0, 6.0]).view(2, 1, 1, 1), torch.tensor([3.0, 1.0]).view(2, 1, 1)
    out, lse = ks.merge_states(outs, lses, base=2, sinks=torch.tensor([math.log(10)]))
    assert out.item() == pytest.approx(1.0)  # (8 * 1 + 2 * 6) / (8 + 2 + 10)
    assert lse.item() == pytest.approx(math.log(20))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_wide_strided_sixteen_bit_parts(device, dtype):
    outs = torch.randint(-8, 8, (2, 2, 3, 700)).to(dtype).transpose(0, 1)
    out, _ = ks.merge_states(outs, torch.zeros(2, 2, 3))
    assert out.dtype == dtype
    assert torch.equal(out, outs.mean(0))
