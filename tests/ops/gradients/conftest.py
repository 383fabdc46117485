import pytest

from keysieve.ops.attention.backward import runs
from keysieve.ops.gradients import tiles
from keysieve.ops.indexer_loss import resolve


@pytest.fixture(params=["whole", "in tiles"])
def tiling(request, monkeypatch):
    """The second splits both the rows and a row's keys."""
    if request.param == "in tiles":
        monkeypatch.setattr(tiles.Room, "for_lists", lambda _, k: (2, max(1, k // 2)))
        monkeypatch.setattr(tiles.Room, "for_ranges", lambda _: (2, 7))


@pytest.fixture
def on_the_kernels(tuned, monkeypatch):
    """A call that takes plain PyTorch fails."""
    monkeypatch.setattr(runs, "add_tile", None)
    monkeypatch.setattr(resolve, "InTorch", None)
    return tuned
