import pytest

from keysieve.kernels.common import tiles
from tests.helpers import withhold


@pytest.fixture(params=["whole", "in tiles"])
def tiling(request, monkeypatch):
    """The second splits both the rows and a row's keys."""
    if request.param == "in tiles":
        monkeypatch.setattr(tiles.Room, "for_lists", lambda _, k: (2, max(1, k // 2)))
        monkeypatch.setattr(tiles.Room, "for_ranges", lambda _: (2, 7))


@pytest.fixture
def on_the_kernels(tuned, monkeypatch):
    """A call that would take plain PyTorch fails."""
    withhold(monkeypatch, "torch")
    return tuned
