"""Each model's layer, with the plans and the code of cards that are not here."""

import pytest
import torch
from rich.progress import Progress

from keysieve.cli.presets import run_preset
from keysieve.runtime import device as devices
from keysieve.testing.outcome import LIMITS
from keysieve.testing.presets import PRESETS
from tests.cards import CARDS


@pytest.mark.parametrize("model", PRESETS)
@pytest.mark.parametrize("card", CARDS)
def test_a_layer_agrees_with_the_reference(hopper, monkeypatch, card, model):
    monkeypatch.setattr(devices, "gpu_of", lambda _: CARDS[card]._replace(runs_on=(9, 0)))
    found = run_preset(model, 20_000, 3, torch.device("cuda"), Progress(disable=True))
    assert found.errors
    assert {name: error for name, error in found.errors.items() if not error <= LIMITS[name]} == {}
