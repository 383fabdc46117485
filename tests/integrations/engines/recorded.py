"""What the real engines have at our hook points, so that CI can check the hooks without them."""

import collections
import importlib.metadata
import inspect
import json
import os
import pkgutil
from pathlib import Path

from keysieve.integrations.engines.hooks import exists

FOLDER = Path(__file__).with_name("recordings")


def _by_holder(names):
    grouped = collections.defaultdict(list)
    for name in sorted(set(names)):
        cut = max(name.rfind("."), name.rfind(":")) + 1
        grouped[name[:cut]].append(name[cut:])
    return {holder: " ".join(members) for holder, members in grouped.items()}


def _parameters(target):
    return " ".join(inspect.signature(pkgutil.resolve_name(target)).parameters)


def expected_by(hooks):
    return {
        "parameters": {hook.target: " ".join(inspect.signature(hook.ours).parameters) for hook in hooks},
        "names": _by_holder(name for hook in hooks for name in hook.needs),
    }


def found_and_recorded(engine, hooks):
    """In the installed engine. KEYSIEVE_TEST_RECORD=1 first writes its file."""
    found = {
        "parameters": {hook.target: _parameters(hook.target) for hook in hooks},
        "names": _by_holder(name for hook in hooks for name in hook.needs if exists(name)),
    }
    file = FOLDER / f"{engine}-{importlib.metadata.version(engine)}.json"
    if os.environ.get("KEYSIEVE_TEST_RECORD"):
        file.write_text(json.dumps(found, indent=1) + "\n")
    return found, json.loads(file.read_text())
