import os

import pytest


@pytest.fixture(scope="package", autouse=True)
def _vllm_on_a_pretended_hopper():
    if not os.environ.get("KEYSIEVE_TEST_ENGINES"):
        pytest.skip("`make test-engines` installs the engines and runs this")
    from tests.integrations.engines.vllm import hopper

    hopper.pretend()
