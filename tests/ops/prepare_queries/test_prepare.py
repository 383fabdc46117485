"""`prepare_queries`."""

import math

import pytest
import torch

import keysieve as ks
from keysieve.ops.queries import reference
from keysieve.ops.queries.reference import quantize_queries
from tests.helpers import ints, same_bits


def table(positions, rope, dtype=torch.float32):
    angles = torch.arange(positions)[:, None] * 1e4 ** -(torch.arange(rope // 2) / (rope // 2))
    return torch.cat([angles.cos(), angles.sin()], 1).to(dtype)


def problem(rows=3, heads=16, index_heads=64, rope=64, dim=128):
    """The queries and weights are parts of wider projections, as in a model."""
    return {
        "q_rope": torch.randn(rows, heads, 3 * rope).bfloat16()[..., 2 * rope :],
        "index_q": torch.randn(rows, index_heads, dim).bfloat16(),
        "weights": torch.randn(rows, dim + index_heads).bfloat16()[:, dim:],
        "positions": torch.randint(500, (rows,)),
        "cos_sin": table(500, rope, torch.bfloat16),
    }


@pytest.mark.parametrize(("interleaved", "wanted"), [(True, [-2, 1, 3, 4]), (False, [-3, 2, 1, 4])])
def test_a_quarter_turn_of_the_first_pair(device, interleaved, wanted):
    q, turns = torch.tensor([[[1.0, 2, 3, 4, 448]]]), torch.tensor([[1.0, 1, 0, 0], [0, 1, 1, 0]])
    options = {"interleaved": interleaved, "index_interleaved": interleaved, "weight_scale": 0.5}
    rotated, codes, folded = ks.prepare_queries(q[..., :4], q, torch.tensor([[6.0]]), ints(1), turns, **options)
    assert rotated.flatten().tolist() == wanted
    assert codes.float().flatten().tolist() == [*wanted, 448]
    assert folded.tolist() == [[3.0]]


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("index_interleaved", [False, True])
@pytest.mark.parametrize("shape", [{}, {"heads": 37, "index_heads": 5, "rope": 8, "dim": 100}, {"dim": 64, "rows": 1}])
def test_it_gives_the_references_bits(kernels, shape, index_interleaved, power_of_two):
    given = problem(**shape)
    given["index_q"][0, 0], given["index_q"][0, 1, -1] = 0, 3e38 * 0.5
    other, positions = table(600, given["cos_sin"].shape[1]).flip(0), given["positions"]
    rotated, codes, folded = ks.prepare_queries(
        **given,
        index_cos_sin=other,
        interleaved=not index_interleaved,
        index_interleaved=index_interleaved,
        weight_scale=0.011,
        power_of_two_scales=power_of_two,
    )
    index_q = reference.rotate(given["index_q"], positions, other, index_interleaved)
    wanted_codes, wanted_weights = quantize_queries(index_q, given["weights"].float() * 0.011, power_of_two)
    wanted = reference.rotate(given["q_rope"], positions, given["cos_sin"], not index_interleaved).bfloat16()
    assert torch.equal(rotated, wanted)
    assert torch.equal(codes.float(), wanted_codes.float())
    assert same_bits(folded, wanted_weights)


def test_a_position_past_the_table_gives_nan_and_a_nan_stays_in_its_head(device):
    given = problem(rows=2, heads=2, index_heads=3)
    inside = ks.prepare_queries(**given | {"positions": ints(0, 499)})
    given["index_q"][0, 1, 100] = math.nan
    rotated, codes, folded = ks.prepare_queries(**given | {"positions": torch.tensor([-7, 1 << 40])})
    assert same_bits(rotated[0], inside[0][0])
    assert rotated[1].isnan().all()
    assert same_bits(codes[0, ::2], inside[1][0, ::2])
    assert folded.isfinite().tolist() == [[True, False, True], [False] * 3]
    assert codes[0, 1, 100].float().isnan()


def test_no_rows(device):
    assert [tuple(one.shape) for one in ks.prepare_queries(**problem(rows=0))] == [(0, 16, 64), (0, 64, 128), (0, 64)]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q_rope": torch.zeros(3, 16, 48)}, ks.Unsupported, "q_rope has 48 dims; it takes a power of two"),
        ({"index_q": torch.zeros(3, 64, 32)}, ValueError, "index_q's dim is 32"),
        ({"cos_sin": torch.zeros(0, 64)}, ValueError, "cos_sin's positions is 0"),
        ({"index_cos_sin": torch.zeros(9, 32)}, ValueError, "index_cos_sin"),
        ({"positions": torch.zeros(3)}, TypeError, "positions"),
        ({"weights": None}, TypeError, "weights"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        ks.prepare_queries(**problem() | change)
