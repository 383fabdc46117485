"""Running an engine's plugin loader."""

import importlib
import logging
import logging.handlers
import os
from unittest import mock

import pytest


def load_plugin(engine, load):
    """Returns what the plugin logged. Its changes last, so these tests run only on request."""
    if not os.environ.get("KEYSIEVE_TEST_ENGINES"):
        pytest.skip("`make test-engines` installs the engines and runs this")
    importlib.import_module(engine)  # it configures logging
    log, records = logging.getLogger(f"{engine}.keysieve"), logging.handlers.BufferingHandler(99)
    log.addHandler(records)
    with mock.patch.dict(os.environ, KEYSIEVE_PLUGIN="all"):
        load()
    return [record.getMessage() for record in records.buffer]
