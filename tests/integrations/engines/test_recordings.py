"""The hooks, against what `make test-engines` recorded from each release that the docs name."""

import json

import pytest

from keysieve.integrations.engines import sglang, vllm
from tests.integrations.engines import recorded


@pytest.mark.parametrize(
    ("release", "engine"), [("vllm-0.35.0", vllm), ("vllm-0.36.0", vllm), ("sglang-1.0.1", sglang)]
)
def test_each_release_has_the_parameters_and_names_that_the_hooks_expect(release, engine):
    assert json.loads((recorded.FOLDER / f"{release}.json").read_text()) == recorded.expected_by(engine.HOOKS)
